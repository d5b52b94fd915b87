#pragma once

#include <algorithm>
#include <array>

#include "base/slot_memory.hpp"
#include "drafter/checkpoint/model.hpp"
#include "drafter/native/buffer.hpp"
#include "drafter/native/kernels.hpp"
#include "dspark/drafter.hpp"

namespace dspark::native {

/// The keys and values of the context: a ring for each slot, layer and head, with position p in cell p % window.
/// A request reads only the cells of its range, so a rollback is free, and a cell takes memory only once it is used.
class KeyCache {
 public:
  struct Ring {
    std::size_t slot = 0;
    std::size_t layer = 0;
    std::size_t head = 0;
  };

  KeyCache(const checkpoint::Model& model, const Geometry& geometry)
      : layers_(model.layers.size()),
        heads_(model.key_heads),
        head_dim_(model.head_dim),
        window_(geometry.window),
        cell_floats_(row_stride(2 * head_dim_)),
        memory_(geometry.max_slots, layers_ * heads_ * window_ * cell_floats_ * sizeof(float),
                SlotMemory::Layout::plain) {}

  void reset(std::size_t slot) const { memory_.discard(slot); }

  void store(const Ring& ring, std::int64_t position, const float* key, const float* value) {
    float* cell = cells_of(ring)[cell_index(position)];
    std::copy_n(key, head_dim_, cell);
    std::copy_n(value, head_dim_, cell + head_dim_);
  }

  /// The range's positions in ascending order: up to the ring's end, and on from its start.
  [[nodiscard]] std::array<KeyRun, 2> read(const Ring& ring, Range range) const {
    const std::size_t first = range.empty() ? 0 : cell_index(range.begin);
    const std::size_t before_wrap = std::min<std::size_t>(range.size(), window_ - first);
    const auto run = [this](Rows cells) { return KeyRun{cells, cells.from_column(head_dim_)}; };
    return {run(cells_of(ring).slice(first, before_wrap)), run(cells_of(ring).slice(0, range.size() - before_wrap))};
  }

 private:
  [[nodiscard]] std::size_t cell_index(std::int64_t position) const {
    return static_cast<std::size_t>(position) % window_;
  }
  [[nodiscard]] Rows cells_of(const Ring& ring) const {
    const Rows all{reinterpret_cast<float*>(memory_.of(ring.slot).data()), cell_floats_};
    return all.slice((ring.layer * heads_ + ring.head) * window_, window_);
  }

  std::size_t layers_;
  std::size_t heads_;
  std::size_t head_dim_;
  std::size_t window_;
  std::size_t cell_floats_;
  SlotMemory memory_;
};

}  // namespace dspark::native
