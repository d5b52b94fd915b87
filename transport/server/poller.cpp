#include "transport/server/poller.hpp"

#include <algorithm>
#include <thread>

namespace dspark::transport {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongestSilence = 10s;

MutableBytes reply_space(const Connection& connection) { return connection.seat().reply.subspan(Seat::kMessageOffset); }

}  // namespace

Poller::Poller(Handover& handover, const Acceptors& acceptors, Duration spin)
    : handover_(&handover), acceptors_(&acceptors), spin_(spin) {
  seated_.reserve(handover.seats);
  sleep_fds_.reserve(handover.seats + 1);
}

std::optional<Request> Poller::receive() {
  for (bool armed = false;;) {
    if (woken_.load(std::memory_order_relaxed) && woken_.exchange(false)) return {};
    now_ = Clock::now();
    begin_pass();
    make_room();
    if (retire_ended()) return {};
    const bool joined = take_newcomers();

    Incoming incoming;
    const Activity activity = poll_all(incoming);
    if (joined || activity != Activity::none) {
      armed = false;
      if (activity != Activity::ended) spin_until_ = now_ + spin_;
    } else if (now_ >= spin_until_ || seated_.empty()) {
      // Arm, go round once more for what came just before, and only then sleep.
      armed ? sleep() : prepare_to_sleep();
      armed = !armed;
    }
    if (activity != Activity::request) continue;
    if (std::optional<Request> request = take_request(incoming)) return request;
  }
}

std::optional<Request> Poller::poll() {
  // A large request takes many reads, and its sender may have to be woken for each. While it keeps coming it is waited
  // for, since otherwise only one buffer of it would arrive for each batch of the drafter.
  constexpr Duration kLongestGap = 300us, kLongestWait = 4ms;
  now_ = Clock::now();
  for (const Time give_up_at = now_ + kLongestWait; now_ < give_up_at; now_ = Clock::now()) {
    begin_pass();
    make_room();
    retire_ended();
    take_newcomers();
    Incoming incoming;
    const Activity activity = poll_all(incoming);
    if (activity == Activity::none) {
      const auto is_arriving = [&](const Seated& each) {
        return !each.asked_at && now_ < each.active_at + kLongestGap && each.connection->mid_frame();
      };
      if (std::ranges::none_of(seated_, is_arriving)) break;
      std::this_thread::yield();
    }
    if (activity != Activity::request) continue;
    if (std::optional<Request> request = take_request(incoming)) return request;
  }
  return {};
}

std::optional<Request> Poller::take_request(const Incoming& incoming) {
  Seated& each = seated_[current_];
  each.asked_at = now_;
  const MutableBytes reply = reply_space(*each.connection);
  if (!incoming.is_echo) return Request{each.id, each.connection->scheme(), incoming.message, reply};
  const Bytes echo = incoming.message.first(std::min(incoming.message.size(), reply.size()));
  copy_bytes(echo, reply);
  send(each.id, echo.size());
  return {};
}

Poller::Seated* Poller::find(ConnectionId id) {
  const auto found = std::ranges::lower_bound(seated_, id, {}, &Seated::id);
  return found != seated_.end() && found->id == id ? &*found : nullptr;
}

void Poller::send(ConnectionId id, std::size_t reply_bytes) {
  Seated* const each = find(id);
  if (each == nullptr) return;
  const Time now = Clock::now();
  const Time asked_at = std::exchange(each->asked_at, std::nullopt).value_or(now);
  if (!each->connection->ended()) each->connection->send(reply_bytes, now - asked_at);
  each->active_at = now;
  spin_until_ = now + spin_;
}

void Poller::close(ConnectionId id) {
  if (Seated* const each = find(id)) {
    each->asked_at.reset();
    each->connection->end("the worker dropped it");
  }
}

void Poller::set_holds_session(ConnectionId id, bool holds) {
  if (Seated* const each = find(id)) each->holds_session = holds;
}

bool Poller::is_open(ConnectionId id) const {
  const auto found = std::ranges::lower_bound(seated_, id, {}, &Seated::id);
  return found != seated_.end() && found->id == id && !found->connection->ended();
}

void Poller::wake() {
  woken_ = true;
  handover_->wake_data.signal();
}

void Poller::shut_down() {
  take_newcomers();
  for (Seated& each : seated_) {
    each.asked_at.reset();
    each.connection->end("the worker is stopping");
  }
  while (!seated_.empty()) {
    begin_pass();
    retire_ended();
  }
}

void Poller::begin_pass() {
  for (const auto& acceptor : *acceptors_) acceptor->begin_pass();
}

void Poller::make_room() {
  // Evict nobody if a seat is free, or if a connection that has ended is about to free one.
  if (seated_.size() < handover_->seats || !handover_->room_wanted) return;
  if (std::any_of(seated_.begin(), seated_.end(), [](const Seated& each) { return each.connection->ended(); })) return;
  const auto oldest =
      std::ranges::find_if(seated_, [](const Seated& each) { return !each.holds_session && !each.asked_at; });
  if (oldest != seated_.end()) oldest->connection->end("it was the oldest, and a newcomer needed its seat");
}

bool Poller::take_newcomers() {
  const std::size_t before = seated_.size();
  while (auto connection = handover_->admitted.pop()) seated_.push_back({++last_id_, std::move(*connection), now_});
  return seated_.size() > before;
}

bool Poller::retire_ended() {
  for (auto each = seated_.begin(); each != seated_.end(); ++each) {
    if (each->asked_at || !each->connection->ended() || !each->connection->wind_down()) continue;
    std::ignore = handover_->retired.push(each->connection);
    seated_.erase(each);
    handover_->wake_control.signal();
    return true;
  }
  return false;
}

Activity Poller::poll_all(Incoming& incoming) {
  Activity all = Activity::none;
  // Starting after the last one served keeps a busy connection from starving the others.
  for (std::size_t step = 1; step <= seated_.size(); ++step) {
    const std::size_t index = (current_ + step) % seated_.size();
    const Activity activity = poll_one(seated_[index], incoming);
    if (activity == Activity::request) {
      current_ = index;
      return activity;
    }
    all = std::max(all, activity);
  }
  return all;
}

Activity Poller::poll_one(Seated& each, Incoming& incoming) {
  if (each.asked_at) return Activity::none;
  Connection& connection = *each.connection;
  if (connection.ended() || connection.hung_up()) return connection.end("the peer closed it");
  const Activity activity = connection.poll(incoming);
  if (activity == Activity::none) {
    if (now_ < each.active_at + kLongestSilence) return activity;
    if (connection.mid_frame()) return connection.end("the peer stalled for 10 s");
    connection.probe_peer();
  }
  each.active_at = now_;
  return activity;
}

void Poller::prepare_to_sleep() {
  handover_->wake_data.clear();
  sleep_fds_.clear();
  sleep_fds_.push_back({handover_->wake_data.fd(), POLLIN, 0});
  for (const Seated& each : seated_) sleep_fds_.push_back(each.connection->prepare_to_sleep());
}

void Poller::sleep() {
  Time deadline = kNever;
  for (const Seated& each : seated_) deadline = std::min(deadline, each.active_at + kLongestSilence);
  poll_until(sleep_fds_, deadline);
}

}  // namespace dspark::transport
