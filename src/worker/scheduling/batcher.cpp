#include "worker/scheduling/batcher.hpp"

namespace dspark::worker {

Batcher::Batcher(const Geometry& geometry, MutableBytes staging) : staging_(staging), results_(geometry) {
  entries_.reserve(geometry.max_slots);
}

void Batcher::start(const RowFormat& format) {
  entries_.clear();
  batch_ = {.rows = staging_.first(0), .format = format};
}

void Batcher::add_rows(Bytes rows) {
  Bytes& all = batch_.rows;
  if (rows.empty()) return;
  if (all.empty() || all.data() + all.size() == rows.data()) {
    all = {all.empty() ? rows.data() : all.data(), all.size() + rows.size()};
    return;
  }
  if (all.data() != staging_.data()) copy_bytes(all, staging_);
  copy_bytes(rows, staging_.subspan(all.size()));
  all = staging_.first(all.size() + rows.size());
}

void Batcher::add_entry(const Entry& entry) {
  const auto rows_so_far = static_cast<std::uint32_t>(batch_.rows.size() / batch_.format.row_bytes());
  entries_.emplace_back(entry).first_row = rows_so_far - entry.row_count;
}

const Batch& Batcher::finish(Mode mode, bool want_margins) {
  batch_.step_id = entries_.front().step_id;
  batch_.want_margins = want_margins;
  batch_.entries = entries_;
  batch_.results = results_.view(0, entries_.size(), mode == Mode::sampled);
  protocol::clear(batch_.results);
  return batch_;
}

}  // namespace dspark::worker
