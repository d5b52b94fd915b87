// The client's side of the messages that are not rounds.
#pragma once

#include <optional>

#include "protocol/hello.hpp"
#include "transport/client/link.hpp"

namespace dspark::client {

/// What a link to a worker of this shape carries. Rows are sent from `resident_rows`, unless that is empty.
transport::LinkShape link_shape(const Geometry& geometry, Bytes resident_rows);
/// For a link that carries no rows, which every worker grants.
transport::LinkShape small_link_shape();

/// The header of `reply`, if it is a well-formed answer to `request`.
std::optional<protocol::Header> reply_header(Bytes reply, const protocol::Header& request);

/// Statuses that no retry can change.
constexpr bool is_fatal(FrameStatus status) {
  return status == FrameStatus::bad_version || status == FrameStatus::identity_mismatch ||
         status == FrameStatus::config_mismatch || status == FrameStatus::unsupported_op;
}

/// Sends SPEC, which leaves the session alone. Gives nothing if the worker does not have that extension, and throws
/// std::runtime_error if there is no usable reply.
std::optional<protocol::Offer> ask_offer(transport::Link& link, const transport::Deadline& deadline);

}  // namespace dspark::client
