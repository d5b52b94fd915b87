// How the steps of several engines become the drafter's batches: short ones are merged, and long ones are cut up.
#pragma once

#include "base/bytes.hpp"
#include "base/clock.hpp"
#include "protocol/draft_table.hpp"
#include "protocol/slot_set.hpp"

namespace dspark::worker {

/// What the drafter has still to do for one engine's step.
struct Work {
  Batch batch;
  /// The batch's own, to be changed as rows are stored.
  std::span<Entry> entries;
  /// The indices of those that failed while their rows were stored.
  protocol::SlotSet failed = {};

  [[nodiscard]] std::uint32_t row_count() const;
};

/// It has no I/O or clock, and allocates only when it is made.
class Batcher {
 public:
  /// A merged batch has its rows in `staging`, which lies in the arena and holds `max_rows` of them.
  Batcher(const Geometry& geometry, MutableBytes staging);

  /// Whether it has more rows than a decode round, and more than the drafter can store without keeping others waiting.
  [[nodiscard]] bool is_long(const Work& work) const;
  /// Takes its first rows, as a batch that only stores them.
  const Batch& cut_piece(Work& work, bool sampled);
  /// Notes the entries that failed in it, and fits the next piece to the time that this one took.
  void finish_piece(Work& work, Duration took);

  [[nodiscard]] bool can_merge(std::uint32_t row_count) const { return row_count <= geometry_.max_rows; }
  /// Copies their rows and entries. They must be of one mode and one kind of rows, and have no more rows than
  /// `can_merge` allows.
  const Batch& merge(std::span<Work* const> works, bool sampled);
  /// Gives each of them its results.
  void split_results(std::span<Work* const> works, bool sampled);

 private:
  Geometry geometry_;
  std::uint32_t decode_rows_;
  MutableBytes staging_;
  std::uint32_t piece_rows_;

  Batch batch_;
  std::vector<Entry> entries_;
  /// For each entry of a piece, its index in the work.
  std::vector<std::uint32_t> sources_;
  protocol::DraftTable results_;
};

}  // namespace dspark::worker
