// The window rule. Worker and client both follow it, which is how the client knows what the worker holds.
#pragma once

#include <algorithm>
#include <optional>

#include "dspark/drafter.hpp"

namespace dspark::protocol {

/// Generations wrap around.
constexpr bool is_newer(std::uint32_t generation, std::uint32_t than) {
  return static_cast<std::int32_t>(generation - than) > 0;
}

/// What is held once `added` has been stored: rows from its start on are replaced, and a gap drops all before it.
constexpr Range with_rows(Range held, Range added, std::uint32_t window) {
  const bool joins = !held.empty() && added.begin <= held.end;
  const std::int64_t begin = joins ? std::min(held.begin, added.begin) : added.begin;
  return {std::max(begin, added.end - window), added.end};
}

/// What is held once the anchor has moved with no new rows. Nothing if rows before the anchor are missing.
constexpr std::optional<Range> rolled_back(Range held, std::int64_t anchor_pos) {
  if (held.empty() || held.end < anchor_pos) return {};
  return Range{std::min(held.begin, anchor_pos), anchor_pos};
}

constexpr bool is_partial(std::uint32_t window_rows, std::int64_t anchor_pos, std::uint32_t window) {
  return window_rows < std::min<std::int64_t>(window, anchor_pos);
}

}  // namespace dspark::protocol
