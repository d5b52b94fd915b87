#pragma once

#include <atomic>

#include "base/log.hpp"
#include "worker/sessions/engines.hpp"

namespace dspark::worker {

/// Admits engines, follows which connection holds each session, and tells the log and the figures of both.
class Sessions {
 public:
  Sessions(const protocol::Offer& offer, std::string_view name, Figures& figures, Transport& transport)
      : engines_(offer, name, figures), figures_(&figures), transport_(&transport) {}

  Engines& engines() { return engines_; }
  [[nodiscard]] const StateMachine& first_machine() const { return engines_.front().machine; }
  [[nodiscard]] const protocol::Offer& offer() const { return first_machine().offer(); }
  [[nodiscard]] std::size_t connected_count() const { return connected_count_; }

  /// The engine whose state machine is to judge this HELLO, or null if it must be turned away. Adds to `freed` the
  /// slots of others that the drafter must forget.
  Engine* admit(const protocol::Message& hello, Time now, protocol::SlotSet& freed);
  void log_accepted_hello(const Engine& engine, Scheme scheme, bool resumed);
  void log_refused_hello(FrameStatus status, Bytes body);

  /// For each message that was accepted in the engine's session.
  void note_holder(Engine& engine, const Request& request, const protocol::Message& message, Time now);
  void end(Engine& engine, Time now);
  /// An engine whose connection has closed since the last call, or null.
  const Engine* drop_closed_holder(const TimeSource& clock);

  /// Any thread may call these two.
  void drain() { draining_ = true; }
  [[nodiscard]] bool is_draining() const { return draining_.load(std::memory_order_relaxed); }

 private:
  void drop_holder(Engine& engine, Time now);
  void update_figures();

  Engines engines_;
  Figures* figures_;
  Transport* transport_;
  std::size_t connected_count_ = 0;
  std::atomic<bool> draining_{false};
  log::Limited log_session_{log::Level::info};
  log::Limited log_refusal_{log::Level::warn};
};

/// For use between quotes, which a peer must not be able to close.
std::string quotable(std::string_view client_name);

}  // namespace dspark::worker
