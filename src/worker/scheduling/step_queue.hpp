#pragma once

#include "worker/health/guarded_drafter.hpp"
#include "worker/injector.hpp"
#include "worker/scheduling/client_clock.hpp"
#include "worker/scheduling/scheduler.hpp"
#include "worker/scheduling/step_times.hpp"
#include "worker/sessions/sessions.hpp"

namespace dspark::worker {

/// Does what the scheduler decides: runs its batches in the drafter, and answers the steps that are ready.
class StepQueue {
 public:
  struct Parts {
    GuardedDrafter* drafter = nullptr;
    DrafterHealth* health = nullptr;
    Transport* transport = nullptr;
    Injector* injector = nullptr;
    Figures* figures = nullptr;
    Sessions* sessions = nullptr;
    const TimeSource* clock = nullptr;
    /// Null where the clock is a simulator's.
    const Stalls* stalls = nullptr;
  };

  StepQueue(const Parts& parts, const Geometry& geometry, const Workload::Memory& memory);

  /// Takes the step that the engine's state machine has begun.
  void add(Engine& engine, const Request& request, const protocol::SlotSet& reset_slots, Time received);
  [[nodiscard]] bool has_work() const { return scheduler_.has_work(); }
  /// At most one batch.
  void take_turn();

  /// Has the drafter forget the slots, and drops what waits for them. False if it threw.
  bool reset(const protocol::SlotSet& slots, Time now);
  /// The engine has said HELLO, with these slots to be reset, or has lost its connection.
  void start_over(const Engine& engine, const protocol::SlotSet& reset_slots = {});
  /// The drafter has restarted, and lost what it had stored.
  void fail_all() { scheduler_.fail_all(); }

 private:
  /// What is kept for each engine's place.
  struct Caller {
    Engine* engine = nullptr;
    ConnectionId connection = 0;
    MutableBytes reply;
    bool pooled = false;
    /// When its step reached this machine, as far as can be told.
    Time arrived;
    Time late_after = kNever;
    ClientClock clock;
    Duration decode_deadline = Company::kUsualDeadline;
    /// Of its last step, which the engine may yet say was slow.
    std::optional<StepTimes> unlogged;
  };
  struct Tally {
    std::size_t served = 0;
    std::size_t failed = 0;
  };

  [[nodiscard]] Company company() const;
  /// False if the drafter threw.
  bool run(const Scheduler::Turn& turn, const Company& present);
  void answer(const Job& job, Tally& tally);
  [[nodiscard]] Duration stalled_since(Time since, Time now) const {
    return parts_.stalls != nullptr ? parts_.stalls->time_since(since, now) : Duration{};
  }
  void log_if_slow(const Job& job, Caller& caller);

  Parts parts_;
  Scheduler scheduler_;
  std::vector<Caller> callers_;
  /// The last reading of the clock, and when the drafter last returned.
  Time now_;
  Time busy_until_;
  log::Limited log_{log::Level::error};
  log::Limited slow_log_{log::Level::warn};
};

}  // namespace dspark::worker
