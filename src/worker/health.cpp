#include "worker/health.hpp"

#include <fmt/format.h>

namespace dspark::worker {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t kMaxThrowsInARow = 20;
/// As many as open a client's breaker.
constexpr std::uint64_t kFailedStepsUntilUnready = 3;
/// Not for ever, because a load balancer sends no further HELLO to a worker that is not ready.
constexpr Duration kUnreadyAfterRefusedSession = 10s;

}  // namespace

DrafterHealth::DrafterHealth(Drafter& drafter, Options options)
    : options_(std::move(options)), restartable_(dynamic_cast<Restartable*>(&drafter)) {
  if (!options_.on_permanent_failure) return;
  watchdog_.emplace("dspark-watchdog", 100ms, [this, report = options_.on_permanent_failure]() mutable {
    const std::string reason = permanent_failure();
    if (!reason.empty() && report) std::exchange(report, nullptr)(reason);
  });
}

void DrafterHealth::session_begun() {
  session_refused_at_.store({}, std::memory_order_relaxed);
  failed_steps_.set(0);
}

void DrafterHealth::step_ended(StepResult result) {
  failed_steps_.set(result == StepResult::some_entry_served ? 0 : failed_steps_.get() + 1);
  throws_in_a_row_ = result == StepResult::threw ? throws_in_a_row_ + 1 : 0;
  if (throws_in_a_row_ != kMaxThrowsInARow) return;
  constexpr const char* kReason = "the drafter failed 20 steps in a row";
  restartable_ != nullptr ? restartable_->restart(kReason) : failure_.store(kReason);
}

std::string DrafterHealth::permanent_failure() const {
  // A drafter that restarts when a call hangs gets the time to do so.
  const Duration limit = restartable_ != nullptr ? 2 * options_.step_timeout + 1s : options_.step_timeout;
  // The clock is read first, so that a pause of this thread cannot age a call that has since returned.
  const Time now = Clock::now();
  const Time busy_since = busy_since_.load(std::memory_order_relaxed);
  if (busy_since != Time{} && now - busy_since > limit) {
    return fmt::format("the drafter has hung for longer than the step timeout of {} ms",
                       whole_ms(options_.step_timeout));
  }
  if (const char* failure = failure_) return failure;
  return restartable_ != nullptr ? restartable_->permanent_failure() : "";
}

std::string DrafterHealth::unreadiness(bool engine_connected) const {
  if ((restartable_ != nullptr && !restartable_->is_ready()) || (options_.is_ready && !options_.is_ready())) {
    return "the drafter is restarting";
  }
  const Time refused_at = session_refused_at_.load(std::memory_order_relaxed);
  if (refused_at != Time{} && Clock::now() - refused_at < kUnreadyAfterRefusedSession) {
    return "the drafter failed to begin a session";
  }
  if (engine_connected && failed_steps_.get() >= kFailedStepsUntilUnready) return "the drafter is failing every entry";
  return permanent_failure();
}

}  // namespace dspark::worker
