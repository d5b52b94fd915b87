#pragma once

#include <random>

#include "client/network.hpp"
#include "client/pool.hpp"
#include "client/session.hpp"
#include "dspark/client.hpp"

namespace dspark::client {

/// The spec of a client that asks the worker for it.
Spec spec_from(const PartialSpec& given, const protocol::Offer& offer);

/// The client's one loop of attempts: it chooses a worker, dials, asks for the worker's offer or for a session, and
/// backs off. It has no thread and is told the time. Its owner calls `attempt` whenever one is due.
class Connector {
 public:
  struct Attempt {
    /// Has a link if the attempt was for a session, and succeeded.
    Session session;
    /// Likewise for an offer.
    std::optional<protocol::Offer> offer = {};
    /// No worker suits the client.
    bool fatal = false;
    std::string detail = {};
  };

  Connector(const ClientOptions& options, Network& network, std::uint64_t seed);

  /// Seeks an offer that suits `ask_for_spec`, or any offer without that. It takes no session.
  void seek_offer() { next_attempt_at_ = {}; }
  /// From now on it seeks sessions.
  void seek_session(const Spec& spec);
  /// Seeks a session in the place of one whose link has died. With an id of 0, the next HELLO begins a new one.
  void replace(Session lost, Time now);

  [[nodiscard]] bool seeks_session() const { return has_spec_; }
  /// Never, while it seeks nothing.
  [[nodiscard]] Time next_attempt_at() const { return next_attempt_at_; }
  /// Tries each worker that is due, until one gives what is sought.
  Attempt attempt(Time now, int cancel_fd = -1);

 private:
  void back_off();
  /// Whether the worker has given what is sought. `detail` gets its description, or the cause.
  bool try_worker(const std::string& endpoint, Time now, int cancel_fd, std::string& detail);
  [[nodiscard]] protocol::Offer suitable_offer(transport::Link& link, const transport::Deadline& deadline) const;
  /// Gives the session a link, and `detail` its description.
  void open(const std::string& endpoint, Duration timeout, int cancel_fd, Session& session, std::string& detail);
  void greet(transport::Link& link, Spec spec, const std::optional<protocol::Offer>& offer, Session& session,
             const transport::Deadline& deadline);
  Bytes send_hello(transport::Link& link, const Spec& spec, Session& session,
                   const transport::Deadline& deadline) const;

  ClientOptions options_;
  Network* network_;
  Pool pool_;
  std::mt19937_64 random_;
  Time last_attempt_at_;
  Time next_attempt_at_ = kNever;
  bool has_spec_ = false;
  std::optional<protocol::Offer> offer_;
  Session session_{.worker_may_have_changed = true};
  bool prefers_projection_ = false;
  /// The last that was fetched.
  std::shared_ptr<const FetchedProjection> projection_;
};

}  // namespace dspark::client
