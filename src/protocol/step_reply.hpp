// The reply to a STEP, to and from bytes.
#pragma once

#include "protocol/draft_table.hpp"
#include "protocol/step.hpp"

namespace dspark::protocol {

struct StepReply {
  explicit StepReply(const Geometry& geometry) : drafts(geometry) {}

  StepReplyHead head;
  std::array<EntryReply, kMaxExtendedSlots> entries;
  /// In use only with `kSampled`.
  std::array<std::uint32_t, kMaxExtendedSlots> masks{};
  DraftTable drafts;

  [[nodiscard]] bool sampled() const { return (head.flags & kSampled) != 0; }
  [[nodiscard]] bool has_margins() const { return (head.flags & kMargins) != 0; }
  [[nodiscard]] Results drafts_of(std::size_t entry) { return drafts.view(entry, 1, sampled()); }
};

constexpr bool is_usable(EntryStatus status) {
  return status == EntryStatus::ok || status == EntryStatus::partial_window;
}

constexpr std::size_t step_reply_bytes(std::size_t entry_count, std::size_t num_spec, std::uint32_t flags) {
  const std::size_t array_bytes = 4 * entry_count * num_spec;
  const std::size_t trailer_bytes = sizeof(TrailerHead) + 4 * entry_count + array_bytes * 2 * kSupportSize + 4;
  return sizeof(StepReplyHead) + entry_count * sizeof(EntryReply) + ((flags & kMargins) != 0 ? 3 : 2) * array_bytes +
         ((flags & kSampled) != 0 ? trailer_bytes : 0);
}

/// Writes the body and gives its length.
std::size_t write_step_reply(StepReply& reply, MutableBytes body);

/// Reads the body of an OK reply to `request`. Gives the rule that it breaks, or nothing if it keeps all.
std::string_view parse_step_reply(Bytes body, const StepRequest& request, const Geometry& geometry, StepReply& reply);

}  // namespace dspark::protocol
