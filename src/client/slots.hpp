#pragma once

#include "base/memory.hpp"
#include "dspark/client.hpp"

namespace dspark::client {

struct Slot {
  enum class Phase { free, prefill, decoding };

  Phase phase = Phase::free;
  std::uint32_t generation = 0;
  /// The rows in the ring.
  Range held;
  /// The lowest position written since the slot was last sent; `held.end` if none.
  std::int64_t unsent_from = 0;
  /// The rows that the worker holds. Nothing if that is not known: the slot is dirty.
  std::optional<Range> mirrored;
  bool in_flight = false;
  /// Rounds in a row that had no room for it.
  std::uint32_t rounds_deferred = 0;
};

/// The requests' phases and their windows. Each window lies in a mirrored ring, so any run of rows is one piece.
class Slots {
 public:
  Slots(const Spec& spec, std::uint32_t first_generation);

  void admit(std::uint32_t index);
  MutableBytes append(std::uint32_t index, std::int64_t first_pos, std::uint32_t row_count);
  Resumption resume(std::uint32_t index, std::int64_t anchor_pos);
  void release(std::uint32_t index);
  /// Throws UsageError unless these can make a round.
  void check(std::span<const Ask> asks, Mode mode);
  void mark_all_dirty();

  Slot& operator[](std::uint32_t index) { return slots_[index]; }
  [[nodiscard]] MutableBytes rows(std::uint32_t index, Range range) const;
  [[nodiscard]] Bytes memory() const { return rings_.bytes(); }

 private:
  Slot& at(std::uint32_t index);
  Slot& in_use(std::uint32_t index);
  Slot& writable(std::uint32_t index);

  Spec spec_;
  std::size_t ring_bytes_;
  Mapping rings_;
  std::vector<Slot> slots_;
};

}  // namespace dspark::client
