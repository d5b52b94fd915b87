// The statuses of dspark-v1, with their values on the wire.
#pragma once

#include <cstdint>
#include <string_view>

#include "dspark/export.hpp"

namespace dspark {

enum class FrameStatus : std::int32_t {
  ok,
  bad_version,
  identity_mismatch,
  config_mismatch,
  no_session,
  stale_seq,
  malformed,
  capacity,
  internal,
  unsupported_op,
};

/// `deferred` is an extension.
enum class EntryStatus : std::uint16_t { ok, partial_window, stale_generation, bad_entry, internal, deferred };

/// The enumerator's name, or "unknown".
DSPARK_EXPORT std::string_view to_string(FrameStatus status);
DSPARK_EXPORT std::string_view to_string(EntryStatus status);

}  // namespace dspark
