#pragma once

#include "worker/served_projection.hpp"
#include "worker/step_queue.hpp"

namespace dspark::worker {

/// Takes each request to its engine's state machine, and does what that asks for. Only the data thread does, which is
/// all that makes the worker lock-free, with one batch in the drafter at a time.
class Dispatcher {
 public:
  /// `figures` has a place for each engine. With more than one, `staging` is room in the arena for a step's rows.
  Dispatcher(Drafter& drafter, Transport& transport, Figures& figures, DrafterHealth& health, std::string name,
             Faults faults, MutableBytes staging = {});

  /// Answers the request or closes its connection, unless it is a STEP. That waits for `take_turn`.
  void handle(const Request& request, Time now);
  [[nodiscard]] bool has_steps() const { return !steps_.empty(); }
  /// Handles the requests that have come meanwhile, and has the drafter serve the steps that wait.
  void take_turn();
  /// Between requests: notes which connections have ended, and publishes what other threads want to know.
  void publish();
  /// The first engine's.
  [[nodiscard]] const StateMachine& machine() const { return engines_.front().machine; }

  /// Any thread may use these.
  Injector& injector() { return injector_; }
  /// As the data thread last fetched them.
  [[nodiscard]] std::string drafter_stats();
  void refresh_drafter_stats();
  /// It refreshes them for the next call.
  [[nodiscard]] std::string stats();
  void drain() { steps_.drain(); }
  [[nodiscard]] bool is_draining() const { return steps_.is_draining(); }

 private:
  /// False while it is restarting. If it has restarted, the state machines and the drafter catch up with that.
  bool drafter_is_ready(Time now);
  /// Null if the HELLO must be turned away.
  Engine* seat(const protocol::Message& hello, Time now);
  bool tell_drafter_of_session(Engine& engine, const protocol::SlotSet& slots_to_reset, Time now);
  void note_holder(Engine& engine, const Request& request, bool by_hello);
  void drop_holder(Engine& engine);
  void count_connected();
  std::size_t begin_session(Engine& engine, const StateMachine::Begun& begun, Bytes body, const Request& request,
                            Time now);
  std::size_t write_stats(const protocol::Header& request, MutableBytes reply);
  [[nodiscard]] std::size_t write_spec(const protocol::Header& request, MutableBytes reply) const;
  void fetch_drafter_stats();
  void log_refused_hello(FrameStatus status, Bytes body);

  GuardedDrafter drafter_;
  Transport* transport_;
  Figures* figures_;
  DrafterHealth* health_;
  std::string name_;
  ServedProjection projection_;
  Engines engines_;
  Injector injector_;
  StepQueue steps_;
  std::uint64_t incarnation_;
  std::size_t connected_engines_ = 0;
  Time started_ = Clock::now();

  std::atomic<bool> drafter_stats_wanted_{true};
  std::mutex drafter_stats_mutex_;
  std::string drafter_stats_;

  log::Limited log_session_{log::Level::info};
  log::Limited log_refusal_{log::Level::warn};
  log::Limited log_failure_{log::Level::error};
};

}  // namespace dspark::worker
