#pragma once

#include "client/fetched_projection.hpp"

namespace dspark::client {

/// A link whose HELLO has been accepted. It passes between the connector, which makes it, and the driver.
struct Session {
  std::unique_ptr<transport::Link> link;
  std::uint32_t id = 0;
  std::uint64_t last_seq = 0;
  /// No round has seen it yet.
  bool is_new = true;
  /// How many connections in a row, with this one, have had no good round. A peer may accept every HELLO and then drop.
  std::uint32_t failed_connections = 0;
  /// While the reply to a round that missed its deadline is still to come: when the link is given up.
  std::optional<Time> late_reply_due = {};

  // What the HELLO settled.
  std::uint32_t extensions = 0;
  RowFormat format;
  /// These may be below the client's own.
  std::uint32_t max_slots = 0;
  std::uint32_t window = 0;
  std::uint32_t row_limit = 0;
  /// Nothing if the worker cannot tell.
  std::optional<bool> windows_kept;
  /// The worker closed the last connection, a dial failed, or this is another worker than before.
  bool worker_may_have_changed = false;
  /// There are other workers to go to.
  bool pooled = false;
  /// The worker's, which a client may follow.
  Identity identity{};
  Identity markov_identity{};
  bool worker_offers_projection = false;
  /// Null if its rows are whole.
  std::shared_ptr<const FetchedProjection> projection = nullptr;

  // What the driver wants of the next session.
  /// Projected rows, if its worker offers them.
  bool prefers_projection = false;
  /// Another worker, since this one is draining or too slow.
  bool move_on = false;
  /// The status with which this worker has shown that it cannot serve the client.
  FrameStatus refused_with = FrameStatus::ok;

  [[nodiscard]] bool has(std::uint32_t extension) const { return (extensions & extension) != 0; }
  /// Between rounds. Discards a late reply that has come. Gives a literal that says why the link is of no more use, or
  /// nothing if it is.
  std::string_view find_trouble(Time now);
};

inline constexpr std::string_view kWorkerClosedLink = "the worker closed the connection";

}  // namespace dspark::client
