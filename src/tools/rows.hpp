#pragma once

#include <cstdint>

#include "base/bytes.hpp"

namespace dspark::tools {

/// The finaliser of SplitMix64.
constexpr std::uint64_t scrambled(std::uint64_t value) {
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

/// Seeded bf16 values of either sign and a size from 1/8 to 2, which a real model can take.
inline void fill_rows(MutableBytes rows, std::uint64_t seed) {
  auto four_values = [state = scrambled(seed)]() mutable {
    return (scrambled(state += 0x9E3779B97F4A7C15) & 0x81FF'81FF'81FF'81FF) | 0x3E00'3E00'3E00'3E00;
  };
  for (; rows.size() >= sizeof(std::uint64_t); rows = rows.subspan(sizeof(std::uint64_t)))
    store(rows, 0, four_values());
  copy_bytes(bytes_of(four_values()).first(rows.size()), rows);
}

}  // namespace dspark::tools
