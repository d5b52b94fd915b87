#pragma once

#include <functional>
#include <random>

#include "client/messages.hpp"
#include "dspark/client.hpp"
#include "transport/client/dialer.hpp"

namespace dspark::client {

/// A link whose HELLO has been accepted.
struct Session {
  std::unique_ptr<transport::Link> link;
  std::uint32_t id = 0;
  std::uint64_t last_seq = 0;
  std::uint32_t row_limit = 0;
  bool may_release = false;
  /// Nothing if the worker cannot tell.
  std::optional<bool> windows_kept;
  bool worker_was_unreachable = false;
  /// When it is handed back: how many connections in a row have had no good round.
  std::uint32_t failed_connections = 0;
};

/// Gets a session back: dials, says HELLO, and works out how long to pause between attempts. It has no thread.
class Connector {
 public:
  struct Attempt {
    /// Has a link if the attempt succeeded.
    Session session;
    bool fatal = false;
    std::string detail;
  };
  using Dial = std::function<transport::Dialed()>;

  Connector(const ClientOptions& options, Dial dial, std::uint64_t seed);

  /// Takes over a session whose link has died. With an id of 0, the next HELLO begins a new one.
  void take_over(Session session);
  /// How long after the start of the last attempt the next one is due.
  Duration pause();
  Attempt attempt(int cancel_fd = -1);

 private:
  void greet(transport::Link& link, int cancel_fd, Attempt& attempt);
  [[nodiscard]] std::string explain_refusal(transport::Link& link, const protocol::HelloReply& reply,
                                            int cancel_fd) const;

  ClientOptions options_;
  Dial dial_;
  std::mt19937_64 random_;
  Session session_;
};

}  // namespace dspark::client
