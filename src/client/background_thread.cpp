#include "client/background_thread.hpp"

#include "base/thread.hpp"

namespace dspark::client {

BackgroundThread::BackgroundThread(const ClientOptions& options)
    : network_(options.endpoint, options.key_file, cancel_.fd()),
      connector_(options, network_, std::uint64_t{std::random_device{}()} << 32 | std::random_device{}()),
      name_(options.name.substr(0, protocol::Hello{}.name.size())),
      thread_(start_thread("dspark-client", [this](const std::stop_token& stop) { run(stop); })) {
  ::sched_getaffinity(0, sizeof allowed_cpus_, &allowed_cpus_);
}

BackgroundThread::~BackgroundThread() {
  thread_.request_stop();
  cancel_.signal();
  wake_.signal();
}

void BackgroundThread::seek_offer() {
  const std::lock_guard lock(mutex_);
  orders_.seek_offer = true;
  wake_.signal();
}

void BackgroundThread::seek_session(const Spec& spec, Bytes resident_rows) {
  const std::lock_guard lock(mutex_);
  orders_.spec = spec;
  orders_.resident_rows = resident_rows;
  offer_.reset();
  detail_ = Report{}.detail;
  wake_.signal();
}

BackgroundThread::Report BackgroundThread::await(Time deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [this] { return offer_ || parking_ != Parking::empty || disabled_; });
  return {offer_, disabled_, detail_};
}

void BackgroundThread::reconnect(Session session, std::string_view why) {
  {
    const std::lock_guard lock(mutex_);
    const bool refused = session.refused_with != FrameStatus::ok;
    disabled_ = refused && !session.pooled;
    // Assigned in place, since a round that fails must not allocate.
    detail_ = why;
    if (refused) detail_.append(" with ").append(to_string(session.refused_with));
    orders_.lost = std::move(session);
    orders_.lost_because = why;
  }
  wake_.signal();
}

void BackgroundThread::close(Session session) {
  closing_ = true;
  reconnect(std::move(session), {});
}

void BackgroundThread::report(SlowRound round) {
  if (slow_rounds_.push(round)) wake_.signal();
}

void BackgroundThread::log_slow_rounds() {
  while (const std::optional<SlowRound> round = slow_rounds_.pop()) slow_log_("{}", round->line(name_));
}

Session BackgroundThread::take_session() {
  for (Parking seen = parking_; seen != Parking::empty; seen = parking_) {
    // An inspection is one system call, and comes only after a pause of the engine.
    if (seen == Parking::inspected) std::this_thread::yield();
    if (seen != Parking::inspected && parking_.compare_exchange_weak(seen, Parking::empty)) return std::move(parked_);
  }
  return {};
}

void BackgroundThread::park(Session session) {
  parked_ = std::move(session);
  parking_.store(Parking::recent, std::memory_order_release);
}

/// With no core idle, the scheduler would wake the thread in the caller's place, and `submit` would last the whole
/// send.
void BackgroundThread::keep_off_this_cpu() {
  const int cpu = ::sched_getcpu();
  if (std::exchange(avoided_cpu_, cpu) == cpu) return;
  cpu_set_t others = allowed_cpus_;
  CPU_CLR(cpu, &others);
  // This fails, and changes nothing, if there is no other.
  ::pthread_setaffinity_np(thread_.native_handle(), sizeof others, &others);
}

void BackgroundThread::send(transport::Link& link, Time deadline) {
  keep_off_this_cpu();
  send_link_ = &link;
  send_deadline_ = deadline;
  send_state_ = SendState::queued;
  wake_.signal();
}

bool BackgroundThread::withdraw_send() {
  SendState queued = SendState::queued;
  return send_state_.compare_exchange_strong(queued, SendState::idle);
}

void BackgroundThread::run(const std::stop_token& stop) {
  constexpr Duration kLookInterval = std::chrono::milliseconds{500};
  for (Time next_look; !stop.stop_requested();) {
    std::ignore = wake_.wait_until(std::min(next_look, connector_.next_attempt_at()));
    wake_.clear();
    if (SendState queued = SendState::queued; send_state_.compare_exchange_strong(queued, SendState::active)) {
      // A failure shows again to whoever receives.
      const bool is_done = send_link_->finish_sending({send_deadline_, cancel_.fd()}) == transport::Progress::done;
      send_state_ = is_done ? SendState::idle : SendState::cut_short;
    }
    log_slow_rounds();
    take_orders();
    if (Clock::now() >= next_look) {
      look_at_parked_session();
      next_look = Clock::now() + kLookInterval;
    }
    if (Clock::now() >= connector_.next_attempt_at() && !is_readable(cancel_.fd())) attempt();
  }
  log_slow_rounds();
}

void BackgroundThread::take_orders() {
  std::unique_lock lock(mutex_);
  Orders orders = std::exchange(orders_, {});
  lock.unlock();
  if (orders.seek_offer) connector_.seek_offer();
  if (orders.spec) {
    network_.set_shape(link_shape(orders.spec->geometry, orders.resident_rows));
    connector_.seek_session(*orders.spec);
  }
  if (orders.lost && !closing_) {
    send_state_ = SendState::idle;
    log_("reconnecting: {}", orders.lost_because);
    connector_.replace(std::move(*orders.lost), Clock::now());
  }
}

void BackgroundThread::look_at_parked_session() {
  Parking seen = Parking::recent;
  if (parking_.compare_exchange_strong(seen, Parking::idle)) return;
  if (seen != Parking::idle || !parking_.compare_exchange_strong(seen, Parking::inspected)) return;
  const std::string_view trouble = parked_.find_trouble(Clock::now());
  if (trouble.empty()) return parking_.store(Parking::idle);
  parked_.worker_may_have_changed = true;
  parked_.link->kill();
  reconnect(std::move(parked_), trouble);
  parking_ = Parking::empty;
}

void BackgroundThread::attempt() {
  Connector::Attempt attempt = connector_.attempt(Clock::now(), cancel_.fd());
  if (is_readable(cancel_.fd())) return;
  const bool connected = attempt.session.link != nullptr;
  const bool is_first = std::exchange(is_first_attempt_, connected || attempt.offer);
  if (connected) {
    log_("connected to {}", attempt.detail);
  } else if (attempt.fatal && connector_.seeks_session() && (is_first || !disabled_)) {
    log::error("drafting is off until a worker suits: {}", attempt.detail);
  } else if (is_first && !attempt.offer && !attempt.fatal) {
    log_("cannot connect, and will keep trying: {}", attempt.detail);
  }
  {
    const std::lock_guard lock(mutex_);
    detail_ = std::move(attempt.detail);
    offer_ = std::move(attempt.offer);
    disabled_ = attempt.fatal;
    if (connected) park(std::move(attempt.session));
  }
  changed_.notify_all();
}

}  // namespace dspark::client
