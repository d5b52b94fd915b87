#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "base/slot_memory.hpp"
#include "drafter/checkpoint/model.hpp"
#include "drafter/native/buffer.hpp"
#include "drafter/native/kernels.hpp"
#include "drafter/native/packing.hpp"
#include "dspark/drafter.hpp"

namespace dspark::native {

/// Writes a head in `KeyFormat::int16`.
inline void narrow_head(std::span<const float> head, std::byte* cell) {
  constexpr float kLastLevel = std::numeric_limits<std::int16_t>::max();
  float largest = 1e-30F;
  for (const float value : head) largest = std::max(largest, std::abs(value));
  const float levels_per_unit = kLastLevel / largest;
  auto* level = reinterpret_cast<std::int16_t*>(cell);
  for (const float value : head) {
    *level++ = static_cast<std::int16_t>(std::bit_cast<std::int32_t>(value * levels_per_unit + kRounder));
  }
  *reinterpret_cast<float*>(level) = largest / kLastLevel;
}

/// The keys and values of the context: a ring for each slot, layer and head, with position p in cell p % cells.
/// A request reads only the cells of its range, so a rollback is free, and a cell takes memory only once it is used.
/// An autoregressive drafter has a ring of states as well, and cells beyond the window for its drafts.
class KeyCache {
 public:
  struct Ring {
    std::size_t slot = 0;
    std::size_t layer = 0;
    std::size_t head = 0;
  };

  /// What one position of one request takes, over all layers.
  static std::size_t bytes_per_position(const checkpoint::Model& model, KeyFormat format) {
    return key_bytes(model, format) + (model.is_autoregressive() ? head_bytes(format, model.hidden) : 0);
  }

  KeyCache(const checkpoint::Model& model, const Geometry& geometry, KeyFormat format)
      : format_(format),
        heads_(model.key_heads),
        head_dim_(model.head_dim),
        state_width_(model.hidden),
        cells_(geometry.window + (model.is_autoregressive() ? geometry.num_spec : 0)),
        states_offset_(cells_ * key_bytes(model, format)),
        memory_(geometry.max_slots, cells_ * bytes_per_position(model, format), SlotMemory::Layout::plain) {}

  [[nodiscard]] std::size_t cells() const { return cells_; }
  void reset(std::size_t slot) const { memory_.discard(slot); }

  void store(const Ring& ring, std::int64_t position, const float* key, const float* value) {
    write({key, head_dim_}, key_at(ring, cell_index(position)));
    write({value, head_dim_}, value_at(ring, cell_index(position)));
  }

  void store_state(std::size_t slot, std::int64_t position, const float* state) {
    write({state, state_width_}, state_at(slot, position));
  }

  void load_state(std::size_t slot, std::int64_t position, float* state) const {
    if (format_ == KeyFormat::int16) {
      const auto* levels = reinterpret_cast<const std::int16_t*>(state_at(slot, position));
      const float unit = *reinterpret_cast<const float*>(levels + state_width_);
      std::transform(levels, levels + state_width_, state, [unit](float level) { return level * unit; });
    } else {
      std::copy_n(reinterpret_cast<const float*>(state_at(slot, position)), state_width_, state);
    }
  }

  /// The range's positions in ascending order: up to the ring's end, and on from its start.
  [[nodiscard]] std::array<KeyRun, 2> read(const Ring& ring, Range range) const {
    const std::size_t first = range.empty() ? 0 : cell_index(range.begin);
    const std::size_t before_wrap = std::min<std::size_t>(range.size(), cells_ - first);
    const auto run = [&](std::size_t from, std::size_t count) {
      return KeyRun{key_at(ring, from), value_at(ring, from), cell_bytes(), count, format_};
    };
    return {run(first, before_wrap), run(0, range.size() - before_wrap)};
  }

 private:
  static std::size_t key_bytes(const checkpoint::Model& model, KeyFormat format) {
    return model.layers.size() * 2 * model.key_heads * head_bytes(format, model.head_dim);
  }
  [[nodiscard]] std::size_t cell_index(std::int64_t position) const {
    return static_cast<std::size_t>(position) % cells_;
  }
  [[nodiscard]] std::size_t cell_bytes() const { return head_bytes(format_, head_dim_); }
  /// A ring has all its keys and then all its values, so that attention reads each as one stream.
  [[nodiscard]] std::byte* key_at(const Ring& ring, std::size_t cell) const {
    return memory_.of(ring.slot).data() + ((ring.layer * heads_ + ring.head) * 2 * cells_ + cell) * cell_bytes();
  }
  [[nodiscard]] std::byte* value_at(const Ring& ring, std::size_t cell) const { return key_at(ring, cells_ + cell); }
  [[nodiscard]] std::byte* state_at(std::size_t slot, std::int64_t position) const {
    return memory_.of(slot).data() + states_offset_ + cell_index(position) * head_bytes(format_, state_width_);
  }

  void write(std::span<const float> values, std::byte* cell) const {
    if (format_ == KeyFormat::int16) {
      narrow_head(values, cell);
    } else {
      std::ranges::copy(values, reinterpret_cast<float*>(cell));
    }
  }

  KeyFormat format_;
  std::size_t heads_;
  std::size_t head_dim_;
  std::size_t state_width_;
  std::size_t cells_;
  std::size_t states_offset_;
  SlotMemory memory_;
};

}  // namespace dspark::native
