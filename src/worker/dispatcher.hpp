#pragma once

#include "base/log.hpp"
#include "dspark/transport.hpp"
#include "worker/health.hpp"
#include "worker/injector.hpp"

namespace dspark::worker {

/// Runs one request to completion: state machine, drafter, reply. Only the data thread does, which is all that makes
/// the worker lock-free and single-inflight.
class Dispatcher {
 public:
  Dispatcher(Drafter& drafter, Transport& transport, Figures& figures, DrafterHealth& health, std::string name,
             Faults faults);

  /// Answers the request, or closes its connection.
  void handle(const Request& request);
  /// Between requests: publishes what other threads want to know.
  void publish();
  [[nodiscard]] const StateMachine& machine() const { return machine_; }

  /// Any thread may use these.
  Injector& injector() { return injector_; }
  [[nodiscard]] std::string stats();

 private:
  template <typename Call>
  bool call_drafter(Time now, Call call);
  /// False while it is restarting. If it has restarted, the state machine and the drafter catch up with that.
  bool drafter_is_ready(Time now);
  bool tell_drafter_of_session(const protocol::SlotSet& slots_to_reset, Time now);
  void ask_drafter_health();
  void note_holder(const Request& request, bool by_hello);
  void reset_slots(const protocol::SlotSet& slots);
  std::size_t begin_session(const StateMachine::Begun& begun, Bytes body, const Request& request, Time now);
  std::size_t draft(const StateMachine::Begun& begun, MutableBytes reply, Time received);
  std::size_t write_stats(const protocol::Header& request, MutableBytes reply);
  std::size_t write_spec(const protocol::Header& request, MutableBytes reply) const;
  void fetch_drafter_stats();
  void log_refused_hello(FrameStatus status, Bytes body);

  Drafter* drafter_;
  Transport* transport_;
  Figures* figures_;
  DrafterHealth* health_;
  std::string name_;
  StateMachine machine_;
  Injector injector_;
  std::uint64_t incarnation_;
  ConnectionId holder_ = 0;
  Time started_ = Clock::now();

  std::atomic<bool> drafter_stats_wanted_{true};
  std::mutex drafter_stats_mutex_;
  std::string drafter_stats_;

  log::Limited log_session_{log::Level::info};
  log::Limited log_refusal_{log::Level::warn};
  log::Limited log_drafter_{log::Level::error};
};

}  // namespace dspark::worker
