#pragma once

#include "worker/restarts.hpp"
#include "worker/sizes.hpp"
#include "worker/stats.hpp"

namespace dspark::worker {

/// Takes each request to its engine's state machine, and does what that asks for. Only the data thread does, which is
/// all that makes the worker lock-free, with one batch in the drafter at a time.
class Dispatcher {
 public:
  /// `figures` has a place for each engine. `memory` is the part of the arena that `Sizes` sets aside for rows.
  Dispatcher(Drafter& drafter, Transport& transport, Figures& figures, DrafterHealth& health, const std::string& name,
             Faults faults, MutableBytes memory, TimeSource clock = Clock::now, const Stalls* stalls = nullptr);

  /// Answers the request or closes its connection, unless it is a STEP. That waits for `take_turn`.
  void handle(const Request& request);
  [[nodiscard]] bool has_work() const { return steps_.has_work(); }
  /// Handles the requests that have come meanwhile, and gives the drafter its next batch.
  void take_turn();
  /// Between requests: notes which connections have ended, and publishes what other threads want to know.
  void publish();

  /// Any thread may use these, as far as their own comments allow.
  Injector& injector() { return injector_; }
  Sessions& sessions() { return sessions_; }
  Stats& stats() { return stats_; }

 private:
  /// Both give the size of the reply.
  std::size_t begin_session(Engine& engine, const StateMachine::Begun& begun, const Request& request, Time now);
  std::size_t render(const protocol::Message& message, MutableBytes reply);
  void fetch_drafter_stats();

  TimeSource clock_;
  Sizes sizes_;
  GuardedDrafter drafter_;
  Transport* transport_;
  Figures* figures_;
  ServedProjection projection_;
  Sessions sessions_;
  Injector injector_;
  StepQueue steps_;
  Restarts restarts_;
  Stats stats_;
  /// Nothing has happened since a step came.
  bool has_just_received_ = false;
};

}  // namespace dspark::worker
