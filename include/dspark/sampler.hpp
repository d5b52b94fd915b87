#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "dspark/spec.hpp"

namespace dspark {

/// What makes a draw repeatable. Draft j of an entry is at `anchor_pos + j`.
struct Draw {
  std::uint64_t key = 0;
  std::uint64_t step_id = 0;
  std::int64_t position = 0;
};

/// Draws a token as sampled mode prescribes, and writes the distribution that it was drawn from. Gives nothing if a
/// logit is NaN or +inf, all are -inf, or there are fewer than `kSupportSize`. Allocates nothing.
DSPARK_EXPORT std::optional<std::int32_t> sample(std::span<const float> logits, const Draw& draw,
                                                 std::span<std::int32_t, kSupportSize> support,
                                                 std::span<float, kSupportSize> q);

}  // namespace dspark
