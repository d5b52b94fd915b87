#include "dspark/sampler.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "protocol/sampling.hpp"
#include "support/allocations.hpp"

namespace dspark {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Sampled {
  explicit Sampled(const std::vector<float>& logits, const Draw& draw = {}) : token(sample(logits, draw, support, q)) {}

  std::array<std::int32_t, kSupportSize> support{};
  std::array<float, kSupportSize> q{};
  std::optional<std::int32_t> token;
};

std::vector<std::uint32_t> tickets(std::uint64_t key, std::uint64_t step_id, std::int64_t anchor_pos) {
  std::vector<std::uint32_t> drawn(5);
  for (std::uint32_t& ticket : drawn) ticket = protocol::ticket({key, step_id, anchor_pos++});
  return drawn;
}

std::vector<float> random_logits(std::size_t count, float spread) {
  std::mt19937 random(1);
  std::vector<float> logits(count);
  for (float& logit : logits) logit = std::uniform_real_distribution(0.0F, spread)(random);
  return logits;
}

/// Pearson's statistic of the tokens against q, over the draws that `draw_for` makes.
template <typename DrawFor>
double chi_square(const std::vector<float>& logits, DrawFor draw_for) {
  constexpr int kDraws = 40'000;
  std::vector<int> seen(logits.size());
  for (int i = 0; i < kDraws; ++i) ++seen.at(Sampled(logits, draw_for(i)).token.value_or(-1));
  const Sampled any(logits);
  double sum = 0;
  for (std::size_t i = 0; i < kSupportSize; ++i) {
    const double expected = double{any.q[i]} * kDraws;
    sum += std::pow(seen[any.support[i]] - expected, 2) / expected;
  }
  return sum;
}

TEST(Sampler, MatchesTheProtocolsVectors) {
  EXPECT_EQ(protocol::sampling_key(1, 0, 1, 42), 0x761b43677163d404U);
  EXPECT_EQ(tickets(0x761b43677163d404, 1, 128),
            (std::vector<std::uint32_t>{9708352, 2826337, 6809639, 7102073, 14228237}));
  EXPECT_EQ(protocol::sampling_key(0xDEADBEEF, 3, 0xFFFFFFFF, -1), 0x2934e505fee7ba00U);
  EXPECT_EQ(tickets(0x2934e505fee7ba00, (1ULL << 32) + 7, 327679),
            (std::vector<std::uint32_t>{16755085, 16624257, 7708299, 4269732, 16520042}));
}

TEST(Sampler, TokensFollowQWhicheverPartOfTheDrawChanges) {
  // With 31 degrees of freedom, one true sampler in a thousand lies beyond each of these.
  constexpr double kLowest = 12.2;
  constexpr double kHighest = 61.1;
  const std::vector<float> logits = random_logits(48, 4);
  for (const double statistic : {
           chi_square(logits,
                      [](std::uint32_t i) {
                        return Draw{protocol::sampling_key(1, 0, 1, i), 1, 1};
                      }),
           chi_square(logits,
                      [](std::uint64_t i) {
                        return Draw{5, i, 1};
                      }),
           chi_square(logits,
                      [](std::int64_t i) {
                        return Draw{5, 1, i};
                      }),
       }) {
    EXPECT_GT(statistic, kLowest);
    EXPECT_LT(statistic, kHighest);
  }
}

TEST(Sampler, BreaksTiesAfterRoundingAndToTheLowerId) {
  std::vector<float> logits(100, 1);
  logits[50] = 1 + 1.0F / 256;  // Halfway, and 1 is the even neighbour.
  logits[60] = 1 + 1.0F / 256 + 1e-6F;
  const Sampled sampled(logits);
  std::array<std::int32_t, kSupportSize> expected{};
  std::iota(expected.begin(), expected.end(), 0);
  expected.back() = 60;
  EXPECT_EQ(sampled.support, expected);
}

TEST(Sampler, GivesTheMissingCountsToTheFirstInRank) {
  std::vector<float> logits(40, -kInfinity);
  logits[5] = logits[6] = logits[7] = 2;
  const Sampled sampled(logits);
  EXPECT_EQ(sampled.q[5] * protocol::kTotalCount, 5592406);
  EXPECT_EQ(sampled.q[6] * protocol::kTotalCount, 5592405);
  EXPECT_EQ(sampled.q[7] * protocol::kTotalCount, 5592405);
}

TEST(Sampler, NeverDrawsATokenWithoutProbability) {
  std::vector<float> logits(kSupportSize, -3e38F);
  logits[17] = 3e38F;
  for (std::uint64_t step_id = 0; step_id < 1000; ++step_id) EXPECT_EQ(Sampled(logits, {1, step_id, 1}).token, 17);
}

TEST(Sampler, RefusesLogitsThatMakeNoDistribution) {
  EXPECT_FALSE(Sampled(std::vector<float>(kSupportSize - 1)).token);
  EXPECT_FALSE(Sampled(std::vector<float>(100, -kInfinity)).token);
  // The largest float rounds to infinity.
  for (const float bad : {std::nanf(""), -std::nanf(""), kInfinity, std::numeric_limits<float>::max()}) {
    for (const std::size_t id : {0, 31, 32, 99}) {
      std::vector<float> logits = random_logits(100, 4);
      logits[id] = bad;
      EXPECT_FALSE(Sampled(logits).token) << bad << " at " << id;
    }
  }
}

TEST(Sampler, AllocatesNothing) {
  const std::vector<float> logits = random_logits(1000, 4);
  const std::uint64_t before = test::allocations_on_this_thread();
  const Sampled sampled(logits, {protocol::sampling_key(1, 0, 1, 42), 1, 1});
  EXPECT_EQ(test::allocations_on_this_thread(), before);
  EXPECT_TRUE(sampled.token);
}

}  // namespace
}  // namespace dspark
