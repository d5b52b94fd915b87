#pragma once

#include <deque>

#include "base/clock.hpp"
#include "dspark/transport.hpp"
#include "worker/sessions/state_machine.hpp"

namespace dspark::worker {

inline constexpr std::uint32_t kMaxEngines = 64;

/// A place for one engine. It is free while its state machine has no session.
struct Engine {
  StateMachine machine;
  std::uint32_t place = 0;
  EngineFigures* figures = nullptr;
  /// The connection that last spoke in its session, while that is open.
  ConnectionId holder = 0;
  Time holder_closed_at = {};
  /// The last holder that was on tcp://.
  ConnectionId stub_holder = 0;
  /// Between its state machine's `begin` and `finish`.
  bool in_step = false;
};

/// Who has a session, and which of the drafter's slots are theirs. It has no I/O, and is told the time.
class Engines {
 public:
  /// How long an engine without a connection keeps its place and its slots from newcomers: the longest that a client
  /// waits between two attempts to reconnect.
  static constexpr Duration kGrace = std::chrono::seconds{2};

  Engines(const protocol::Offer& offer, std::string_view name, Figures& figures);

  /// Whose message this is. For an unknown session it is a dummy without one, which refuses whatever needs one.
  Engine& of_session(std::uint32_t session);
  /// For a HELLO that suits the worker. Null if there is no room. Adds to `freed` the slots of sessions that it ends.
  Engine* find_place(const protocol::Header& header, const protocol::Hello& hello, Time now, protocol::SlotSet& freed);

  /// The worker's offer has changed with the drafter. Ends the sessions that rested on the old one.
  void forget_windows(const Spec& spec, bool offers_projection);

  [[nodiscard]] const Engine& front() const { return places_.front(); }
  auto begin() { return places_.begin(); }
  auto end() { return places_.end(); }

 private:
  Engine* reserve(std::uint32_t slot_count);

  std::deque<Engine> places_;
  Engine dummy_;
};

}  // namespace dspark::worker
