#pragma once

#include <vector>

#include "base/bytes.hpp"
#include "dspark/drafter.hpp"

namespace dspark::worker {

/// Rows whose step has been answered, and which the drafter has still to store. A slot's are of consecutive positions.
/// It allocates only when it is made.
class Backlog {
 public:
  /// `memory` lies in the arena, so that the drafter can read the rows where they are.
  Backlog(MutableBytes memory, std::uint32_t max_slots);

  [[nodiscard]] bool empty() const { return runs_.empty(); }
  [[nodiscard]] std::size_t capacity_bytes() const { return memory_.size(); }
  [[nodiscard]] Range positions(std::uint32_t slot) const { return positions_[slot]; }

  /// Copies as many of the rows as there is room for, and gives their number. They follow the slot's others.
  std::uint32_t add(std::uint32_t slot, std::int64_t first_pos, Bytes rows, std::size_t row_bytes);
  /// Drops the slot's rows outside `kept`.
  void keep(std::uint32_t slot, Range kept);
  /// The rows from this one of the slot's positions on, as far as they lie in one piece.
  [[nodiscard]] Bytes rows_from(std::uint32_t slot, std::int64_t position) const;

 private:
  struct Run {
    std::uint32_t slot = 0;
    Range positions;
    std::size_t offset = 0;
    std::size_t row_bytes = 0;

    [[nodiscard]] std::size_t end_offset() const { return offset + positions.size() * row_bytes; }
  };

  MutableBytes memory_;
  /// In the order of their offsets.
  std::vector<Run> runs_;
  std::vector<Range> positions_;
};

}  // namespace dspark::worker
