#include "dspark/sampler.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "protocol/sampling.hpp"

namespace dspark {
namespace {

constexpr float kTemperature = 0.7F;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Candidate {
  float logit = 0;
  std::int32_t id = 0;
  std::uint32_t count = 0;
};
using Candidates = std::array<Candidate, kSupportSize>;

/// Nearest, ties to even. Not for NaN.
float round_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::bit_cast<float>((bits + 0x7FFFU + ((bits >> 16) & 1U)) & 0xFFFF0000U);
}

/// Ranks the best logits, ties to the lower id. False on a NaN.
bool rank(std::span<const float> logits, Candidates& best) {
  std::size_t held = 0;
  for (std::size_t id = 0; id < logits.size(); ++id) {
    // Rounding is monotonic, so nearly every logit is ruled out unrounded. A NaN is not.
    if (held == best.size() && logits[id] <= best.back().logit) continue;
    if (std::isnan(logits[id])) return false;
    const float logit = round_to_bf16(logits[id]);
    if (held == best.size() && logit <= best.back().logit) continue;
    held = std::min(held + 1, best.size());
    std::size_t place = held - 1;
    for (; place > 0 && best[place - 1].logit < logit; --place) best[place] = best[place - 1];
    best[place] = {logit, static_cast<std::int32_t>(id)};
  }
  return true;
}

void share_out_counts(Candidates& ranked) {
  std::array<float, kSupportSize> weights{};
  double sum = 0;
  for (std::size_t i = 0; i < ranked.size(); ++i) {
    weights[i] = std::exp((ranked[i].logit - ranked.front().logit) / kTemperature);
    sum += weights[i];
  }
  std::uint32_t missing = protocol::kTotalCount;
  for (std::size_t i = 0; i < ranked.size(); ++i) {
    ranked[i].count = static_cast<std::uint32_t>(weights[i] / sum * protocol::kTotalCount);
    missing -= ranked[i].count;
  }
  ranked.front().count += missing;
}

}  // namespace

std::optional<std::int32_t> sample(std::span<const float> logits, const Draw& draw,
                                   std::span<std::int32_t, kSupportSize> support, std::span<float, kSupportSize> q) {
  Candidates best;
  if (logits.size() < best.size() || !rank(logits, best) || std::abs(best.front().logit) == kInfinity) return {};
  share_out_counts(best);
  std::sort(best.begin(), best.end(), [](const Candidate& a, const Candidate& b) { return a.id < b.id; });

  const std::uint32_t ticket = protocol::ticket(draw);
  std::optional<std::int32_t> token;
  std::uint32_t running_count = 0;
  for (std::size_t i = 0; i < best.size(); ++i) {
    support[i] = best[i].id;
    q[i] = static_cast<float>(best[i].count) / protocol::kTotalCount;
    running_count += best[i].count;
    if (!token && running_count > ticket) token = best[i].id;
  }
  return token;
}

}  // namespace dspark
