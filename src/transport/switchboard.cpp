#include "transport/switchboard.hpp"

#include <algorithm>

namespace dspark::transport {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFrameLimit = 10s;

MutableBytes reply_space(const Connection& connection) { return connection.seat().reply.subspan(Seat::kMessageOffset); }

}  // namespace

Switchboard::Switchboard(Handover& handover, Uring* ring, Duration spin)
    : handover_(&handover), ring_(ring), spin_(spin) {
  lines_.reserve(handover.seats);
  sleep_fds_.reserve(handover.seats + 1);
}

std::optional<Request> Switchboard::receive() {
  for (bool armed = false;;) {
    if (woken_.load(std::memory_order_relaxed) && woken_.exchange(false)) return {};
    now_ = Clock::now();
    if (ring_ != nullptr) ring_->turn();
    make_room();
    if (retire_ended()) return {};
    const bool joined = take_newcomers();

    Incoming incoming;
    const Activity activity = poll_lines(incoming);
    if (joined || activity != Activity::none) {
      armed = false;
      if (activity != Activity::ended) spin_until_ = now_ + spin_;
    } else if (now_ >= spin_until_ || lines_.empty()) {
      // Arm, go round once more for what came just before, and only then sleep.
      armed ? sleep() : prepare_to_sleep();
      armed = !armed;
    }
    if (activity != Activity::request) continue;

    received_at_ = now_;
    const Line& line = lines_[current_];
    const MutableBytes reply = reply_space(*line.connection);
    if (!incoming.is_echo) return Request{line.id, line.connection->scheme(), incoming.message, reply};
    const Bytes echo = incoming.message.first(std::min(incoming.message.size(), reply.size()));
    copy_bytes(echo, reply);
    send(echo.size());
  }
}

void Switchboard::send(std::size_t reply_bytes) {
  const Time now = Clock::now();
  lines_[current_].connection->send(reply_bytes, now - received_at_);
  spin_until_ = now + spin_;
}

void Switchboard::close(ConnectionId id) {
  for (const Line& line : lines_) {
    if (line.id == id) line.connection->end("the worker dropped it");
  }
}

bool Switchboard::is_open(ConnectionId id) const {
  return std::any_of(lines_.begin(), lines_.end(),
                     [=](const Line& line) { return line.id == id && !line.connection->ended(); });
}

void Switchboard::wake() {
  woken_ = true;
  handover_->wake_data.signal();
}

void Switchboard::shut_down() {
  take_newcomers();
  for (const Line& line : lines_) line.connection->end("the worker is stopping");
  while (!lines_.empty()) {
    if (ring_ != nullptr) ring_->turn();
    retire_ended();
  }
}

void Switchboard::make_room() {
  // With a seat on its way back already, nobody else need leave.
  if (lines_.size() < handover_->seats || !handover_->room_wanted) return;
  if (std::any_of(lines_.begin(), lines_.end(), [](const Line& line) { return line.connection->ended(); })) return;
  lines_[lines_.front().id == protected_ ? 1 : 0].connection->end("it was the oldest, and a newcomer needed its seat");
}

bool Switchboard::take_newcomers() {
  const std::size_t before = lines_.size();
  while (auto connection = handover_->admitted.pop()) lines_.push_back({++last_id_, std::move(*connection)});
  return lines_.size() > before;
}

bool Switchboard::retire_ended() {
  for (auto line = lines_.begin(); line != lines_.end(); ++line) {
    if (!line->connection->ended() || !line->connection->wind_down()) continue;
    std::ignore = handover_->retired.push(line->connection);
    lines_.erase(line);
    handover_->wake_control.signal();
    return true;
  }
  return false;
}

Activity Switchboard::poll_lines(Incoming& incoming) {
  Activity all = Activity::none;
  // Starting after the last one served keeps a busy connection from starving the others.
  for (std::size_t step = 1; step <= lines_.size(); ++step) {
    const std::size_t index = (current_ + step) % lines_.size();
    const Activity activity = poll(lines_[index], incoming);
    if (activity == Activity::request) {
      current_ = index;
      return activity;
    }
    all = std::max(all, activity);
  }
  return all;
}

Activity Switchboard::poll(Line& line, Incoming& incoming) {
  Connection& connection = *line.connection;
  if (connection.ended() || connection.hung_up()) return connection.end("the peer closed it");
  const Activity activity = connection.poll(incoming);
  if (activity == Activity::request || !connection.mid_frame()) {
    line.frame_deadline = kNever;
  } else if (line.frame_deadline == kNever) {
    line.frame_deadline = now_ + kFrameLimit;
  } else if (now_ >= line.frame_deadline) {
    return connection.end("a frame took more than 10 s");
  }
  return activity;
}

void Switchboard::prepare_to_sleep() {
  handover_->wake_data.clear();
  sleep_fds_.clear();
  sleep_fds_.push_back({handover_->wake_data.fd(), POLLIN, 0});
  for (const Line& line : lines_) sleep_fds_.push_back(line.connection->prepare_to_sleep());
}

void Switchboard::sleep() {
  Time deadline = kNever;
  for (const Line& line : lines_) deadline = std::min(deadline, line.frame_deadline);
  poll_until(sleep_fds_, deadline);
}

}  // namespace dspark::transport
