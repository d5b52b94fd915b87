#pragma once

#include <deque>

#include "base/clock.hpp"
#include "dspark/transport.hpp"
#include "worker/state_machine.hpp"

namespace dspark::worker {

inline constexpr std::uint32_t kMaxEngines = 64;

/// A place for one engine. It is free while its state machine has no session.
struct Engine {
  StateMachine machine;
  EngineFigures* figures = nullptr;
  /// The connection that last spoke in its session, while that is open.
  ConnectionId holder = 0;
  Time holder_closed_at = {};
  /// Between its state machine's `begin` and `finish`.
  bool in_step = false;
};

/// Who has a session, and which of the drafter's slots are theirs. It has no I/O, and is told the time.
///
/// A worker for one engine gives its only place to whoever says HELLO, unless the HELLO is polite.
class Engines {
 public:
  /// How long an engine without a connection keeps its place and its slots from newcomers: the longest
  /// that a client waits between two attempts to reconnect.
  static constexpr Duration kGrace = std::chrono::seconds{2};

  Engines(const protocol::Offer& offer, std::string_view name, Figures& figures);

  /// Whose message this is. For an unknown session it is an engine that has none, and so refuses what needs one.
  Engine& of_session(std::uint32_t session);
  /// For a HELLO that suits the worker. Null if there is no room. Adds to `freed` the slots of engines that have left.
  Engine* seat(const protocol::Header& header, const protocol::Hello& hello, Time now, protocol::SlotSet& freed);

  [[nodiscard]] bool is_shared() const { return places_ > 1; }
  [[nodiscard]] const Engine& front() const { return engines_.front(); }
  /// All that can have a session, and in a shared worker then the one for strangers.
  auto begin() { return engines_.begin(); }
  auto end() { return engines_.end(); }

 private:
  Engine* reserve(std::uint32_t slot_count);

  std::size_t places_;
  std::deque<Engine> engines_;
  EngineFigures nobodys_figures_;
};

}  // namespace dspark::worker
