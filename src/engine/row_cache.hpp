// The rows of the tokens in an engine's KV cache, so that a prefix hit still gives the drafter its window.
//
// A row is filed under the place that its token's keys and values were written to, not under the text. A request can
// therefore get only the rows of the very keys that it attends to. Whatever the engine takes into account before it
// shares a block (prefix, adapter, image, cache salt) holds here too. That rests on seeing every write to a place.
#pragma once

#include <vector>

#include "base/memory.hpp"
#include "base/prefaulter.hpp"

namespace dspark::engine {

/// When it is full, rows give way in the order of their places in memory. One that was used meanwhile is passed over.
class RowCache {
 public:
  /// `capacity_bytes` includes the bookkeeping of the rows. It holds at least one.
  RowCache(std::size_t capacity_bytes, std::size_t row_bytes);

  /// The memory to write the row of this place into. Empty for a place that no KV cache has.
  MutableBytes insert(std::int64_t place, std::int64_t position);
  /// Empty unless the place has a row, and that row is of this position.
  Bytes find(std::int64_t place, std::int64_t position);
  void copy(std::int64_t from_place, std::int64_t to_place);
  void clear();

  /// The first 65,536 whose rows have given way since `forget_evictions`.
  [[nodiscard]] std::span<const std::uint32_t> evicted_places() const { return evicted_places_; }
  void forget_evictions() { evicted_places_.clear(); }

 private:
  static constexpr std::uint32_t kNone = UINT32_MAX;

  struct Label {
    std::uint32_t place = kNone;
    std::uint32_t position = 0;
    bool was_used = false;
  };

  [[nodiscard]] std::uint32_t index_of(std::int64_t place) const;
  [[nodiscard]] MutableBytes row(std::uint32_t index) const;
  std::uint32_t take_index();
  void erase(std::uint32_t index);

  std::size_t row_bytes_;
  std::size_t capacity_rows_;
  /// One for each row that has been written so far.
  std::vector<Label> labels_;
  std::vector<std::uint32_t> index_by_place_;
  std::uint32_t next_to_evict_ = 0;
  std::vector<std::uint32_t> evicted_places_;
  Mapping rows_;
  Prefaulter prefaulter_;
};

}  // namespace dspark::engine
