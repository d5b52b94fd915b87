#pragma once

#include <random>

#include "client/fetched_projection.hpp"
#include "client/messages.hpp"
#include "client/network.hpp"
#include "client/pool.hpp"
#include "dspark/client.hpp"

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
  /// Or it is another worker than before.
  bool worker_was_unreachable = false;
  /// There are other workers to go to.
  bool pooled = false;
  /// The worker's, which a client may follow.
  Identity identity{};
  Identity markov_identity{};
  bool worker_offers_projection = false;
  /// Null if its rows are whole.
  std::shared_ptr<const FetchedProjection> projection = nullptr;

  // When it is handed back.
  /// How many connections in a row have had no good round.
  std::uint32_t failed_connections = 0;
  /// The next should have projected rows, if its worker offers them.
  bool prefers_projection = false;
  /// Its worker is draining or too slow, so another is better.
  bool move_on = false;
  /// The status with which its worker has shown that it cannot serve this client.
  FrameStatus refused_with = FrameStatus::ok;
};

/// Gets a session back: chooses a worker, dials, says HELLO, and works out how long to pause between attempts. It has
/// no thread.
class Connector {
 public:
  struct Attempt {
    /// Has a link if the attempt succeeded.
    Session session;
    /// No worker suits the client.
    bool fatal = false;
    std::string detail;
  };

  Connector(const ClientOptions& options, Network& network, std::uint64_t seed);

  /// Takes over a session whose link has died. With an id of 0, the next HELLO begins a new one.
  void take_over(Session session, Time now);
  /// How long after the start of the last attempt the next one is due.
  Duration pause();
  /// Tries each worker that is due, until one gives a session.
  Attempt attempt(Time now, int cancel_fd = -1);

 private:
  /// Whether the worker has given a session. `detail` gets its description, or the cause.
  bool try_worker(const std::string& endpoint, Time now, int cancel_fd, std::string& detail);
  void greet(transport::Link& link, Session& session, const transport::Deadline& deadline);
  Bytes send_hello(transport::Link& link, Session& session, bool projected, const transport::Deadline& deadline) const;
  [[nodiscard]] std::string explain_refusal(transport::Link& link, const protocol::HelloReply& reply,
                                            const transport::Deadline& deadline) const;

  ClientOptions options_;
  Network* network_;
  Pool pool_;
  std::mt19937_64 random_;
  Session session_;
  bool prefers_projection_ = false;
  /// The last that was fetched.
  std::shared_ptr<const FetchedProjection> projection_;
};

}  // namespace dspark::client
