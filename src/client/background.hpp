#pragma once

#include "client/session.hpp"
#include "client/slow_round.hpp"

namespace dspark::client {

/// Does what the engine's thread must not wait for: connecting, logging and the sending of a submitted round. It
/// also keeps the session between the driver's calls, so that it can replace one that dies while the engine is idle.
class Background {
 public:
  Background() = default;
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  virtual ~Background() = default;

  /// Takes back a session whose link has been killed, and gets a new link. `why` is a literal.
  virtual void reconnect(Session session, std::string_view why) = 0;
  /// Takes it back for good, since the client is closing.
  virtual void close(Session session) = 0;
  /// Has a link if one is ready.
  virtual Session take_session() = 0;
  /// Takes back a session that works.
  virtual void park(Session session) = 0;
  /// No worker suits the client for now.
  [[nodiscard]] virtual bool is_disabled() const = 0;
  /// Logs it, unless too many have come.
  virtual void report(SlowRound round) = 0;

  /// Sends the call that has been begun on the link.
  virtual void send(transport::Link& link, Time deadline) = 0;
  /// True if that had not started, and now will not.
  virtual bool withdraw_send() = 0;
  [[nodiscard]] virtual bool is_sending() const = 0;
  /// False while it is sending, or if it gave up a send on this link at the deadline.
  [[nodiscard]] virtual bool has_sent() const = 0;
};

}  // namespace dspark::client
