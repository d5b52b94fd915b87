#pragma once

#include <functional>
#include <string>

#include "base/counter.hpp"
#include "base/log.hpp"
#include "base/ticker.hpp"
#include "base/time_limit.hpp"
#include "dspark/drafter.hpp"
#include "dspark/restartable.hpp"
#include "worker/health/stalls.hpp"

namespace dspark::worker {

/// Decides whether the drafter is ready, must be restarted, or has failed permanently.
///
/// The data thread reports what happens with plain stores, and the verdicts read only those. So a data thread that is
/// stuck in the drafter holds up neither the watchdog nor a health probe.
class DrafterHealth {
 public:
  struct Options {
    Duration step_timeout = std::chrono::seconds{10};
    /// Called once, on the watchdog's thread.
    std::function<void(const std::string& reason)> on_permanent_failure;
    /// Where the watchdog keeps the number of restarts after a fault.
    Counter* restarts = nullptr;
  };
  enum class StepResult { some_entry_served, every_entry_failed, threw };

  /// The drafter must outlive it.
  DrafterHealth(Drafter& drafter, Options options);

  // For the data thread.
  void call_began(Time now) { busy_since_.store(now, std::memory_order_relaxed); }
  void call_ended() { busy_since_.store({}, std::memory_order_relaxed); }
  void session_begun();
  /// True after each 20 in a row. It is then time to find out whether the drafter takes any session at all.
  [[nodiscard]] bool session_refused(Time now);
  void takes_no_session() { give_up("the drafter failed to begin 20 sessions in a row"); }
  void step_ended(StepResult result);
  void reported_unhealthy() { failure_ = "the drafter says that it is unhealthy"; }
  void transport_failed() { failure_ = "the transport threw an exception, so nothing is served any more"; }
  /// Null for a drafter that cannot restart.
  [[nodiscard]] Restartable* restartable() const { return restartable_; }
  void restarted() { throws_in_a_row_ = refusals_in_a_row_ = 0; }

  [[nodiscard]] const Stalls& stalls() const { return stalls_; }

  // For any thread. Both are empty if all is well.
  /// Why only a new process can help.
  [[nodiscard]] std::string permanent_failure() const;
  /// Why an engine cannot expect drafts now.
  [[nodiscard]] std::string unreadiness(bool engine_connected) const;

 private:
  /// `reason` is a literal.
  void give_up(const char* reason);
  void watch();

  Options options_;
  Restartable* restartable_;
  std::uint32_t throws_in_a_row_ = 0;
  std::uint32_t refusals_in_a_row_ = 0;
  /// Steps in a row that served no entry.
  Counter failed_steps_;
  /// These two are the clock's epoch while there is no such event.
  std::atomic<Time> busy_since_{Time{}};
  std::atomic<Time> session_refused_at_{Time{}};
  std::atomic<const char*> failure_{nullptr};
  std::atomic<bool> hung_{false};
  log::Limited log_{log::Level::error};

  // The watchdog's own: the call that it last saw, and how long that may still take.
  Time watched_since_;
  TimeLimit watched_limit_{{}, {}};
  Stalls stalls_;
  Ticker watchdog_;
};

}  // namespace dspark::worker
