#include "worker/health/health.hpp"

#include <fmt/format.h>

#include "base/contain.hpp"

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
    : options_(std::move(options)),
      restartable_(drafter.restartable()),
      stalls_(TimeLimit::look_interval(options_.step_timeout)),
      watchdog_("dspark-watchdog", TimeLimit::look_interval(options_.step_timeout), [this] { watch(); }) {}

void DrafterHealth::watch() {
  // The clock is read first, so that a delay of this thread cannot age a call that has since returned.
  const Time now = Clock::now();
  stalls_.tick(now);
  const Time busy_since = busy_since_.load(std::memory_order_relaxed);
  if (std::exchange(watched_since_, busy_since) != busy_since) {
    // A drafter that restarts when a call hangs gets the time to do so.
    watched_limit_ = {restartable_ != nullptr ? 2 * options_.step_timeout + 1s : options_.step_timeout, busy_since};
  }
  hung_ = busy_since != Time{} && watched_limit_.has_passed(now);
  if (restartable_ != nullptr && options_.restarts != nullptr) options_.restarts->set(restartable_->restart_count());

  if (!options_.on_permanent_failure) return;
  if (const std::string reason = permanent_failure(); !reason.empty()) {
    contain(log_, "on_drafter_dead", [&] { std::exchange(options_.on_permanent_failure, nullptr)(reason); });
  }
}

void DrafterHealth::give_up(const char* reason) {
  restartable_ != nullptr ? restartable_->restart(reason) : failure_.store(reason);
}

void DrafterHealth::session_begun() {
  session_refused_at_.store({}, std::memory_order_relaxed);
  failed_steps_.set(0);
  refusals_in_a_row_ = 0;
}

bool DrafterHealth::session_refused(Time now) {
  session_refused_at_.store(now, std::memory_order_relaxed);
  return ++refusals_in_a_row_ % kMaxThrowsInARow == 0;
}

void DrafterHealth::step_ended(StepResult result) {
  failed_steps_.set(result == StepResult::some_entry_served ? 0 : failed_steps_.get() + 1);
  throws_in_a_row_ = result == StepResult::threw ? throws_in_a_row_ + 1 : 0;
  if (throws_in_a_row_ == kMaxThrowsInARow) give_up("the drafter failed 20 steps in a row");
}

std::string DrafterHealth::permanent_failure() const {
  if (hung_) {
    return fmt::format("the drafter has hung for longer than the step timeout of {} ms",
                       whole_ms(options_.step_timeout));
  }
  if (const char* failure = failure_) return failure;
  return restartable_ != nullptr ? restartable_->permanent_failure() : "";
}

std::string DrafterHealth::unreadiness(bool engine_connected) const {
  if (restartable_ != nullptr && !restartable_->is_ready()) return "the drafter is restarting";
  const Time refused_at = session_refused_at_.load(std::memory_order_relaxed);
  if (refused_at != Time{} && Clock::now() - refused_at < kUnreadyAfterRefusedSession) {
    return "the drafter failed to begin a session";
  }
  if (engine_connected && failed_steps_.get() >= kFailedStepsUntilUnready) return "the drafter is failing every entry";
  return permanent_failure();
}

}  // namespace dspark::worker
