#include "client/background_thread.hpp"

#include "base/thread.hpp"

namespace dspark::client {

BackgroundThread::BackgroundThread(const ClientOptions& options, Bytes resident_rows)
    : network_(options.endpoint, options.key_file, link_shape(options.spec.geometry, resident_rows), cancel_.fd()),
      connector_(options, network_, std::uint64_t{std::random_device{}()} << 32 | std::random_device{}()),
      thread_(start_thread("dspark-client", [this](const std::stop_token& stop) { run(stop); })) {
  ::sched_getaffinity(0, sizeof allowed_cpus_, &allowed_cpus_);
}

BackgroundThread::~BackgroundThread() {
  thread_.request_stop();
  cancel_.signal();
  wake_.signal();
}

void BackgroundThread::reconnect(Session session, std::string_view why) {
  {
    const std::lock_guard lock(mutex_);
    const bool refused = session.refused_with != FrameStatus::ok;
    disabled_ = refused && !session.pooled;
    // Assigned in place, since a round that fails must not allocate.
    detail_ = why;
    if (refused) detail_.append(" with ").append(to_string(session.refused_with));
    lost_ = std::move(session);
    lost_because_ = why;
  }
  wake_.signal();
}

void BackgroundThread::close(Session session) {
  closing_ = true;
  reconnect(std::move(session), {});
}

Session BackgroundThread::take_session() {
  if (!is_ready_) return {};
  const std::lock_guard lock(mutex_);
  is_ready_ = false;
  return std::move(ready_);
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

void BackgroundThread::wait_for_session(Time deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [this] { return is_ready_ || disabled_; });
}

std::string BackgroundThread::detail() {
  const std::lock_guard lock(mutex_);
  return detail_;
}

void BackgroundThread::run(const std::stop_token& stop) {
  do {
    wake_.clear();
    if (SendState queued = SendState::queued; send_state_.compare_exchange_strong(queued, SendState::active)) {
      // A failure shows again to whoever receives.
      send_link_->finish_sending({send_deadline_, cancel_.fd()});
      send_state_ = SendState::idle;
    }
    std::unique_lock lock(mutex_);
    std::optional<Session> lost = std::exchange(lost_, std::nullopt);
    const std::string_view why = lost_because_;
    lock.unlock();
    if (lost && !closing_) connect(std::move(*lost), why);
  } while (!stop.stop_requested() && wake_.wait_until(kNever));
}

void BackgroundThread::connect(Session lost, std::string_view why) {
  if (!why.empty()) log_("reconnecting: {}", why);
  connector_.take_over(std::move(lost), Clock::now());
  for (bool first = true; !cancel_.wait_until(last_attempt_at_ + connector_.pause()); first = false) {
    last_attempt_at_ = Clock::now();
    Connector::Attempt attempt = connector_.attempt(last_attempt_at_, cancel_.fd());
    if (is_readable(cancel_.fd())) return;
    const bool connected = attempt.session.link != nullptr;
    if (connected) log_("connected to {}", attempt.detail);
    if (attempt.fatal && (first || !disabled_)) log::error("drafting is off until a worker suits: {}", attempt.detail);
    if (first && !connected && !attempt.fatal) log_("cannot connect, and will keep trying: {}", attempt.detail);
    {
      const std::lock_guard lock(mutex_);
      detail_ = std::move(attempt.detail);
      ready_ = std::move(attempt.session);
      is_ready_ = connected;
      disabled_ = attempt.fatal;
    }
    changed_.notify_all();
    if (connected) return;
  }
}

}  // namespace dspark::client
