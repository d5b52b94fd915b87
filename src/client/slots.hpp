#pragma once

#include "base/prefaulter.hpp"
#include "base/slot_memory.hpp"
#include "dspark/client.hpp"
#include "protocol/slot_set.hpp"

namespace dspark::client {

struct Slot {
  enum class Phase { free, prefill, decoding };

  Phase phase = Phase::free;
  std::uint32_t generation = 0;
  /// The rows in the ring. When they are dropped, it keeps its end.
  Range held;
  /// The rows that the worker has confirmed, up to the first that has been rewritten since. It may hold later ones.
  Range synced;
  /// Rows below this position have been sent before.
  std::int64_t sent_until = 0;
  /// Rounds in a row that left it deferred.
  std::uint32_t rounds_waiting = 0;
  bool in_flight = false;
  /// It was released while in flight, so its memory is given back when the round ends.
  bool discard_after_round = false;
};

/// The requests' phases and their windows. Each window lies in a mirrored ring, so any run of rows is one piece.
class Slots {
 public:
  Slots(const Spec& spec, std::uint32_t first_generation);

  void admit(std::uint32_t index);
  MutableBytes append(std::uint32_t index, std::int64_t first_pos, std::uint32_t row_count);
  void append_batch(std::span<const RowRun> runs);
  Resumption resume(std::uint32_t index, std::int64_t anchor_pos);
  void release(std::uint32_t index);
  void keep_rings(std::uint32_t count);
  /// Throws UsageError unless these can make a round.
  void check(std::span<const Ask> asks, Mode mode);
  /// The worker has lost every window.
  void forget_synced();
  /// Rows are of another kind from now on. Between rounds only.
  void drop_windows(const RowFormat& format);
  [[nodiscard]] const RowFormat& format() const { return format_; }
  /// The round that sent this slot's rows has ended.
  void end_flight(std::uint32_t index);
  /// Those whose release the worker has not confirmed.
  protocol::SlotSet& released() { return released_; }

  Slot& operator[](std::uint32_t index) { return slots_[index]; }
  [[nodiscard]] MutableBytes rows(std::uint32_t index, Range range) const;
  /// Empty if the rings are too large to be resident.
  [[nodiscard]] Bytes resident_memory() const { return resident_memory_; }

 private:
  Slot& at(std::uint32_t index);
  Slot& in_use(std::uint32_t index);
  Slot& writable(std::uint32_t index);
  void check_append(std::uint32_t index, std::int64_t first_pos, std::size_t row_count);
  [[nodiscard]] std::size_t row_count_of(const RowRun& run) const;
  MutableBytes add_rows(std::uint32_t index, Range added);

  Spec spec_;
  RowFormat format_;
  SlotMemory rings_;
  std::uint32_t kept_rings_ = 0;
  std::unique_ptr<Prefaulter> prefaulter_;
  /// Those that were first made. The network may have registered them, so they are never replaced.
  Bytes resident_memory_;
  std::vector<Slot> slots_;
  protocol::SlotSet released_;
};

}  // namespace dspark::client
