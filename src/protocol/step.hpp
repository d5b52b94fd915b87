// A STEP request, to and from bytes.
#pragma once

#include "protocol/slot_set.hpp"
#include "protocol/wire.hpp"

namespace dspark::protocol {

struct Step {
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

/// The most that comes before the rows in a STEP message of ours. It is the same for all sessions of up to 32 slots.
constexpr std::size_t max_step_prefix_bytes(std::uint32_t max_slots) {
  return sizeof(Header) +
         round_up(step_table_bytes(std::max(max_slots, kMaxSlots), true) + sizeof(SlotSet), kRowAlignment);
}
static_assert(max_step_prefix_bytes(1) == 1632, "workers of the first release grant no more than this and the rows");

/// What a session's STEPs are held to.
struct StepRules {
  bool sampled = false;
  bool may_release = false;
  bool projected = false;
};

/// Checks the whole frame. `step` is meaningful only if the result is OK.
FrameStatus parse_step(Bytes body, const Geometry& geometry, StepRules rules, Step& step);

/// Writes the body up to the rows, and gives that length. Sets `step.head.rows_offset`.
std::size_t write_step_prefix(Step& step, MutableBytes body);

/// The largest request and reply that a peer of this shape must take, and no less than what deployed clients ask for.
std::uint32_t request_limit_bytes(const Geometry& geometry);
std::uint32_t reply_limit_bytes(const Geometry& geometry);

}  // namespace dspark::protocol
