#pragma once

#include <functional>
#include <random>

#include "dspark/client.hpp"
#include "protocol/wire.hpp"
#include "transport/client/dialer.hpp"

namespace dspark::client {

/// What a link to a worker of this shape carries. Rows are sent from `window_memory`.
transport::LinkShape link_shape(const Geometry& geometry, Bytes window_memory);

/// The header of `reply`, if it is a well-formed answer to `request`.
std::optional<protocol::Header> reply_header(Bytes reply, const protocol::Header& request);

/// Statuses that no retry can change.
constexpr bool is_fatal(FrameStatus status) {
  return status == FrameStatus::bad_version || status == FrameStatus::identity_mismatch ||
         status == FrameStatus::config_mismatch || status == FrameStatus::unsupported_op;
}

/// A link whose HELLO has been accepted.
struct Session {
  std::unique_ptr<transport::Link> link;
  std::uint32_t id = 0;
  std::uint64_t last_seq = 0;
  std::uint32_t row_limit = 0;
  bool worker_was_unreachable = false;
};

/// Gets a session back: dials, says HELLO, and works out how long to pause between attempts. It has no thread.
class Connector {
 public:
  struct Attempt {
    /// Has a link if the attempt succeeded.
    Session session;
    bool fatal = false;
    std::string detail;
    /// After a failure, from the start of this attempt to the start of the next.
    Duration pause{};
  };
  using Dial = std::function<transport::Dialed()>;

  Connector(const ClientOptions& options, Dial dial, std::uint64_t seed);

  /// Takes over a session whose link has died. With an id of 0, the next HELLO begins a new one.
  void take_over(Session session);
  Attempt attempt(int cancel_fd = -1);

 private:
  void greet(transport::Link& link, int cancel_fd, Attempt& attempt);

  ClientOptions options_;
  Dial dial_;
  std::mt19937_64 random_;
  Session session_;
  Duration backoff_{};
};

}  // namespace dspark::client
