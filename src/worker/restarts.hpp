#pragma once

#include "worker/scheduling/step_queue.hpp"
#include "worker/served_projection.hpp"

namespace dspark::worker {

/// Follows the drafter through its restarts. After each, the steps, the sessions and the projection catch up with it.
class Restarts {
 public:
  /// `restartable` is null for a drafter that cannot restart.
  Restarts(Restartable* restartable, GuardedDrafter& drafter, Sessions& sessions, StepQueue& steps,
           ServedProjection& projection)
      : restartable_(restartable),
        drafter_(&drafter),
        sessions_(&sessions),
        steps_(&steps),
        projection_(&projection),
        incarnation_(restartable != nullptr ? restartable->incarnation() : 0) {}

  /// False while it is restarting. An unloaded drafter is asked back.
  bool drafter_is_ready(Time now) { return restartable_ == nullptr || catch_up(now); }
  /// Only catches up with a restart that is over.
  void look(Time now) {
    if (restartable_ != nullptr && restartable_->has_restarted()) catch_up(now);
  }

 private:
  bool catch_up(Time now);

  Restartable* restartable_;
  GuardedDrafter* drafter_;
  Sessions* sessions_;
  StepQueue* steps_;
  ServedProjection* projection_;
  std::uint64_t incarnation_;
};

}  // namespace dspark::worker
