#pragma once

#include "dspark/engine_core.hpp"

namespace dspark::engine {

/// One request's part of a `TargetStep`.
struct Pass {
  std::uint32_t request = 0;
  /// The index of its first token in the step.
  std::size_t start = 0;
  std::uint32_t token_count = 0;
  /// The positions of the tokens that stood. The anchor follows them.
  Range kept;
  std::optional<std::int32_t> anchor;

  static Pass of(const TargetStep& step, std::size_t index) {
    const std::int64_t count = step.starts[index + 1] - step.starts[index];
    const std::int64_t first = step.first_positions[index];
    const std::int64_t anchor = step.anchors[index];
    return {static_cast<std::uint32_t>(step.requests[index]),
            static_cast<std::size_t>(step.starts[index]),
            static_cast<std::uint32_t>(count),
            {first, first + count - step.rejected[index]},
            anchor < 0 ? std::nullopt : std::optional(static_cast<std::int32_t>(anchor))};
  }
};

}  // namespace dspark::engine
