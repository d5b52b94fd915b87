// A STEP request, to and from bytes.
#pragma once

#include "protocol/row_format.hpp"
#include "protocol/slot_set.hpp"

namespace dspark::protocol {

struct StepRequest {
  StepHead head;
  std::array<StepEntry, kMaxExtendedSlots> entries;
  /// In use only with `kSampled`.
  std::array<SampleRecord, kMaxExtendedSlots> records;
  /// Slots whose requests have ended. In use only with `kHasReleases`.
  SlotSet released;
  /// The rows within the body that was parsed.
  Bytes rows;

  [[nodiscard]] std::size_t size() const { return head.entry_count; }
  [[nodiscard]] bool sampled() const { return (head.flags & kSampled) != 0; }
};

/// Where the head, the entries and the records end.
constexpr std::size_t step_table_bytes(std::size_t entry_count, bool sampled) {
  return sizeof(StepHead) + entry_count * (sizeof(StepEntry) + (sampled ? sizeof(SampleRecord) : 0));
}

/// The most that comes before the rows in a STEP message of ours.
constexpr std::size_t max_step_prefix_bytes(std::uint32_t max_slots) {
  return sizeof(Header) + round_up(step_table_bytes(max_slots, true) + sizeof(SlotSet), kRowAlignment);
}

/// What a session's STEPs are held to.
struct StepRules {
  bool sampled = false;
  bool may_release = false;
  std::size_t row_bytes = 0;
  bool limits_rows = true;
};

/// Checks the whole frame. `step` is meaningful only if the result is OK.
FrameStatus parse_step(Bytes body, const Geometry& geometry, StepRules rules, StepRequest& step);

/// Writes the body up to the rows, and gives that length. Sets `step.head.rows_offset`.
std::size_t write_step_prefix(StepRequest& step, MutableBytes body);

/// The largest request and reply that a peer of this shape must take, and no less than what deployed clients ask for.
std::uint32_t request_limit_bytes(const Geometry& geometry);
std::uint32_t reply_limit_bytes(const Geometry& geometry);

}  // namespace dspark::protocol
