#include "protocol/window.hpp"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace dspark::protocol {
namespace {

using Positions = std::set<std::int64_t>;

/// What the rule is for, said another way: the unbroken run of known positions that ends at the anchor.
Positions run_before(const Positions& known, std::int64_t anchor_pos, std::uint32_t window) {
  Positions run;
  for (auto position = anchor_pos - 1; known.contains(position) && run.size() < window; --position)
    run.insert(position);
  return run;
}

Positions positions_of(Range range) {
  Positions all;
  for (auto position = range.begin; position < range.end; ++position) all.insert(position);
  return all;
}

TEST(WindowRule, KeepsTheUnbrokenRunBeforeTheAnchor) {
  std::mt19937 random(1);
  for (const std::uint32_t window : {1U, 2U, 7U, 16U}) {
    Range held;
    Positions known;
    for (int round = 0; round < 5000; ++round) {
      const auto first = std::max<std::int64_t>(0, held.end + std::uniform_int_distribution(-20, 3)(random));
      const std::int64_t anchor_pos = first + std::uniform_int_distribution<std::int64_t>(0, window)(random);
      if (anchor_pos > first) {
        known.merge(positions_of({first, anchor_pos}));
        held = with_rows(held, {first, anchor_pos}, window);
      } else {
        const auto after = rolled_back(held, anchor_pos);
        ASSERT_EQ(after.has_value(), !known.empty() && *known.rbegin() >= anchor_pos - 1) << "round " << round;
        held = after.value_or(Range{});
      }
      known = run_before(known, anchor_pos, window);
      ASSERT_EQ(positions_of(held), known) << "window " << window << ", round " << round;
    }
  }
}

TEST(WindowRule, GenerationsAreNewerForHalfTheCircle) {
  for (const std::uint32_t base : {0U, 1U, 0x7FFFFFFFU, 0x80000000U, 0xFFFFFFFFU}) {
    EXPECT_FALSE(is_newer(base, base));
    EXPECT_TRUE(is_newer(base + 1, base));
    EXPECT_TRUE(is_newer(base + 0x7FFFFFFFU, base));
    EXPECT_FALSE(is_newer(base + 0x80000000U, base));
    EXPECT_FALSE(is_newer(base - 1, base));
  }
}

}  // namespace
}  // namespace dspark::protocol
