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
        memory_(geometry.max_slots, layers_ * heads_ * 2 * window_ * head_dim_ * sizeof(float),
                SlotMemory::Layout::plain) {
    memory_.warn_if_it_cannot_fill();
  }

  void reset(std::size_t slot) const { memory_.discard(slot); }

  void store(const Ring& ring, std::int64_t position, const float* key, const float* value) {
    const KeyRun cells = cells_of(ring);
    std::copy_n(key, head_dim_, cells.keys[cell_index(position)]);
    std::copy_n(value, head_dim_, cells.values[cell_index(position)]);
  }

  /// The range's positions in ascending order: up to the ring's end, and on from its start.
  [[nodiscard]] std::array<KeyRun, 2> read(const Ring& ring, Range range) const {
    const std::size_t first = range.empty() ? 0 : cell_index(range.begin);
    const std::size_t before_wrap = std::min<std::size_t>(range.size(), window_ - first);
    const KeyRun cells = cells_of(ring);
    const auto run = [&](std::size_t from, std::size_t count) {
      return KeyRun{cells.keys.slice(from, count), cells.values.slice(from, count)};
    };
    return {run(first, before_wrap), run(0, range.size() - before_wrap)};
  }

 private:
  [[nodiscard]] std::size_t cell_index(std::int64_t position) const {
    return static_cast<std::size_t>(position) % window_;
  }
  /// All the keys and then all the values, so that attention reads each as one stream.
  [[nodiscard]] KeyRun cells_of(const Ring& ring) const {
    const Rows all{reinterpret_cast<float*>(memory_.of(ring.slot).data()), head_dim_};
    const std::size_t first = (ring.layer * heads_ + ring.head) * 2 * window_;
    return {all.slice(first, window_), all.slice(first + window_, window_)};
  }

  std::size_t layers_;
  std::size_t heads_;
  std::size_t head_dim_;
  std::size_t window_;
  SlotMemory memory_;
};

}  // namespace dspark::native
