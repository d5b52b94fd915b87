// Misbehaviour on demand, for people who test clients.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "dspark/status.hpp"

namespace dspark {

enum class Times { never, once, always };

/// An entry of a well-formed STEP, as it was on the wire.
struct SeenEntry {
  std::uint64_t step_id = 0;
  std::uint32_t slot = 0;
  std::uint32_t generation = 0;
  std::int64_t first_pos = 0;
  std::uint32_t row_count = 0;
  std::int32_t anchor_token = 0;
  std::int64_t anchor_pos = 0;
  bool new_generation = false;
  bool need_draft = false;
  bool resync = false;
};

struct Faults {
  struct Refusal {
    Times times = Times::never;
    FrameStatus status = FrameStatus::internal;
  };
  struct EntryFault {
    Times times = Times::never;
    EntryStatus status = EntryStatus::internal;
    /// Every slot if empty.
    std::optional<std::uint32_t> slot;
  };

  /// Added to the drafting time of each STEP.
  std::chrono::microseconds delay{0};
  /// A refused message does not reach the state machine.
  Refusal hello;
  Refusal step;
  /// Changes the reply only: the slot has moved on as usual.
  EntryFault entry;
  /// Handles a STEP, and then closes the connection in place of the reply.
  Times drop = Times::never;
  /// May change the next reply to a STEP, header included. Both functions run on the data thread, and
  /// what they throw is logged.
  std::function<void(std::vector<std::byte>&)> edit_reply;
  std::function<void(const SeenEntry&)> on_entry;
};

}  // namespace dspark
