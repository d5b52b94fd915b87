#pragma once

#include "base/bytes.hpp"
#include "protocol/draft_table.hpp"

namespace dspark::worker {

/// Builds a batch from entries whose rows lie anywhere in the arena. It allocates only when it is made.
class Batcher {
 public:
  /// `staging` lies in the arena, and holds the geometry's `max_rows`.
  Batcher(const Geometry& geometry, MutableBytes staging);

  void start(const RowFormat& format);
  /// A drafter takes one array of rows, so they are copied unless they follow the last ones already.
  void add_rows(Bytes rows);
  /// Its rows are the last `row_count` that were added.
  void add_entry(const Entry& entry);
  const Batch& finish(Mode mode, bool want_margins);

 private:
  MutableBytes staging_;
  Batch batch_;
  std::vector<Entry> entries_;
  protocol::DraftTable results_;
};

}  // namespace dspark::worker
