#pragma once

#include "base/slot_memory.hpp"
#include "dspark/drafter.hpp"

namespace dspark {

/// Each slot's window of raw rows, for drafters that want them.
class RowRing {
 public:
  explicit RowRing(const Geometry& geometry)
      : window_(geometry.window),
        row_bytes_(RowFormat::of(geometry).row_bytes()),
        memory_(geometry.max_slots, window_ * row_bytes_, SlotMemory::Layout::plain) {
    memory_.warn_if_it_cannot_fill();
  }

  void store(const Entry& entry, Bytes batch_rows) {
    for (std::uint32_t i = 0; i < entry.row_count; ++i) {
      copy_past_cache(batch_rows.subspan((entry.first_row + i) * row_bytes_, row_bytes_),
                      place(entry.slot, entry.first_pos + i));
    }
  }

  void reset(std::uint32_t slot) const { memory_.discard(slot); }

  /// `position` is in the range of the slot's last entry.
  [[nodiscard]] Bytes row(std::uint32_t slot, std::int64_t position) const { return place(slot, position); }

 private:
  [[nodiscard]] MutableBytes place(std::uint32_t slot, std::int64_t position) const {
    return memory_.of(slot).subspan(static_cast<std::size_t>(position) % window_ * row_bytes_, row_bytes_);
  }

  std::size_t window_;
  std::size_t row_bytes_;
  SlotMemory memory_;
};

}  // namespace dspark
