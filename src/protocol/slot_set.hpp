#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "dspark/spec.hpp"

namespace dspark::protocol {

/// A bit for each slot, from the lowest bit of the first byte on. The wire and a child's mailbox carry it as it is.
struct SlotSet {
  static constexpr std::uint32_t kWordBits = 64;

  std::array<std::uint64_t, kMaxExtendedSlots / kWordBits> words{};

  /// Slots 0 to `count` - 1.
  static constexpr SlotSet first(std::uint32_t count) {
    SlotSet set;
    for (std::uint32_t slot = 0; slot < count; ++slot) set.insert(slot);
    return set;
  }

  constexpr void insert(std::uint32_t slot) { words[slot / kWordBits] |= bit(slot); }
  constexpr void erase(std::uint32_t slot) { words[slot / kWordBits] &= ~bit(slot); }
  [[nodiscard]] constexpr bool contains(std::uint32_t slot) const { return (words[slot / kWordBits] & bit(slot)) != 0; }
  [[nodiscard]] constexpr bool empty() const { return (words[0] | words[1] | words[2] | words[3]) == 0; }

  template <typename Visit>
  void for_each(Visit visit) const {
    if (empty()) return;
    for (std::uint32_t word = 0; word < words.size(); ++word) {
      for (std::uint64_t bits = words[word]; bits != 0; bits &= bits - 1) {
        visit(word * kWordBits + static_cast<std::uint32_t>(std::countr_zero(bits)));
      }
    }
  }

  bool operator==(const SlotSet&) const = default;

 private:
  static constexpr std::uint64_t bit(std::uint32_t slot) { return std::uint64_t{1} << slot % kWordBits; }
};
static_assert(sizeof(SlotSet) == 32);

}  // namespace dspark::protocol
