#include "worker/scheduling/batcher.hpp"

namespace dspark::worker {
namespace {

/// A fifth of a client's default deadline.
constexpr Duration kPieceTime = std::chrono::milliseconds{10};
/// Each piece reads the weights again, so smaller ones would be nearly all overhead.
constexpr std::uint32_t kFewestPieceRows = 32;

}  // namespace

std::uint32_t Work::row_count() const {
  std::uint32_t count = 0;
  for (const Entry& entry : entries) count += entry.row_count;
  return count;
}

Batcher::Batcher(const Geometry& geometry, MutableBytes staging)
    : geometry_(geometry),
      decode_rows_(1 + geometry.num_spec),
      staging_(staging),
      piece_rows_(kFewestPieceRows),
      results_(geometry) {
  entries_.reserve(geometry.max_slots);
  sources_.reserve(geometry.max_slots);
}

bool Batcher::is_long(const Work& work) const {
  return work.row_count() > std::max<std::size_t>(piece_rows_, work.entries.size() * decode_rows_);
}

const Batch& Batcher::cut_piece(Work& work, bool sampled) {
  entries_.clear();
  sources_.clear();
  std::uint32_t wanted_rows = piece_rows_;
  std::uint32_t end_row = 0;
  for (std::uint32_t index = 0; index < work.entries.size() && wanted_rows > 0; ++index) {
    Entry& entry = work.entries[index];
    const std::uint32_t count = std::min(entry.row_count, wanted_rows);
    if (count == 0) continue;
    const std::int64_t end_pos = entry.first_pos + count;
    entries_.push_back({.range = {entry.range.begin, end_pos},
                        .first_pos = entry.first_pos,
                        .anchor_pos = end_pos,
                        .slot = entry.slot,
                        .first_row = entry.first_row,
                        .row_count = count,
                        .step_id = entry.step_id});
    sources_.push_back(index);
    entry.first_pos = end_pos;
    entry.row_count -= count;
    end_row = entry.first_row += count;
    wanted_rows -= count;
  }
  const std::size_t row_bytes = work.batch.format.row_bytes();
  batch_ = {.step_id = work.batch.step_id,
            .entries = entries_,
            .rows = work.batch.rows.first(end_row * row_bytes),
            .results = results_.view(0, entries_.size(), sampled),
            .format = work.batch.format};
  protocol::clear(batch_.results);

  work.batch.rows = work.batch.rows.subspan(end_row * row_bytes);
  for (Entry& entry : work.entries) entry.first_row -= std::min(entry.first_row, end_row);
  return batch_;
}

void Batcher::finish_piece(Work& work, Duration took) {
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    if (batch_.results.failed[i] != 0) work.failed.insert(sources_[i]);
  }
  const std::int64_t fitting = piece_rows_ * kPieceTime / std::max(took, kPieceTime / 2);
  piece_rows_ =
      std::max(kFewestPieceRows, static_cast<std::uint32_t>(std::min<std::int64_t>(fitting, geometry_.max_rows / 2)));
}

const Batch& Batcher::merge(std::span<Work* const> works, bool sampled) {
  entries_.clear();
  const RowFormat format = works.front()->batch.format;
  const std::size_t row_bytes = format.row_bytes();
  std::uint32_t next_row = 0;
  bool want_margins = false;
  for (const Work* work : works) {
    want_margins |= work->batch.want_margins;
    for (const Entry& entry : work->entries) {
      copy_bytes(work->batch.rows.subspan(entry.first_row * row_bytes, entry.row_count * row_bytes),
                 staging_.subspan(next_row * row_bytes));
      entries_.emplace_back(entry).first_row = next_row;
      next_row += entry.row_count;
    }
  }
  batch_ = {works.front()->batch.step_id,
            want_margins,
            entries_,
            staging_.first(next_row * row_bytes),
            results_.view(0, entries_.size(), sampled),
            format};
  protocol::clear(batch_.results);
  return batch_;
}

void Batcher::split_results(std::span<Work* const> works, bool sampled) {
  std::size_t first = 0;
  for (const Work* work : works) {
    protocol::copy(results_.view(first, work->entries.size(), sampled), work->batch.results);
    first += work->entries.size();
  }
}

}  // namespace dspark::worker
