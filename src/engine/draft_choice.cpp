#include "engine/draft_choice.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace dspark::engine {
namespace {

/// Less likely drafts are left out even if they seem free, since a small cost is lost in the noise of the measurement.
constexpr float kLeastFirstChance = 0.1F, kLeastChance = 0.02F;
/// A step of another size shows what a token costs. Such trials may take this share of the engine's rate.
constexpr double kTrialShare = 0.003;
constexpr std::uint32_t kLeastRoundsPerTrial = 4;
/// Only a step without drafts shows what the engine would do with no drafter. Curves that were fitted to wide steps
/// alone can be wrong about that by a factor of two.
constexpr std::uint32_t kRoundsToFirstPlainStep = 12, kRoundsPerPlainStep = 256;

}  // namespace

Graphs::Graphs(std::vector<std::uint32_t> requests_by_drafts) : requests_by_drafts_(std::move(requests_by_drafts)) {
  for (std::uint32_t drafts = 0; drafts < requests_by_drafts_.size(); ++drafts) {
    max_tokens_ = std::max(max_tokens_, requests_by_drafts_[drafts] * (1 + drafts));
  }
}

bool Graphs::has(double requests, std::uint32_t drafts) const {
  return drafts == 0 || (drafts < requests_by_drafts_.size() && requests <= requests_by_drafts_[drafts]);
}

DraftChoice::DraftChoice(std::uint32_t max_drafts, Graphs graphs)
    : graphs_(std::move(graphs)), gain_by_place_(max_drafts) {
  candidates_.reserve(kGrades + max_drafts + 1);
}

/// Calls `visit(place, survival, grade)`.
template <typename Visit>
void DraftChoice::for_each_likely(const Offer& offer, Visit visit) {
  float survival = 1;
  for (std::uint32_t place = 0; place < offer.chances.size(); ++place) {
    survival *= offer.chances[place];
    if (survival < (place == 0 ? kLeastFirstChance : kLeastChance)) return;
    visit(place, survival, std::min(static_cast<std::uint32_t>(survival * kGrades), kGrades - 1));
  }
}

void DraftChoice::survey(std::span<const Offer> offers, std::uint32_t requests) {
  requests_ = requests;
  fixed_ = {static_cast<double>(requests), static_cast<double>(requests)};
  widest_fixed_ = 0;
  by_grade_.fill({});
  std::ranges::fill(gain_by_place_, 0);
  for (const Offer& offer : offers) {
    const auto fixed_drafts = static_cast<std::uint32_t>(offer.is_fixed ? offer.chances.size() : 0);
    fixed_.tokens += fixed_drafts;
    widest_fixed_ = std::max(widest_fixed_, fixed_drafts);
    for_each_likely(offer, [&](std::uint32_t place, float survival, std::uint32_t grade) {
      gain_by_place_[place] += survival;
      (offer.is_fixed ? fixed_ : by_grade_[grade]).gain += survival;
      by_grade_[grade].tokens += offer.is_fixed ? 0 : 1;
    });
  }
}

void DraftChoice::list_candidates(const Timing& timing, Cadence cadence) {
  const auto add = [&](Sum sum, std::uint32_t width, std::uint32_t lowest_grade) {
    candidates_.push_back(
        {sum.tokens, sum.gain / timing.period_s(cadence, requests_, sum.tokens), width, lowest_grade});
  };
  candidates_.clear();
  Sum even{static_cast<double>(requests_), static_cast<double>(requests_)};
  for (std::uint32_t width = 1; width <= gain_by_place_.size(); ++width) {
    even = {even.tokens + requests_, even.gain + gain_by_place_[width - 1]};
    if (width >= widest_fixed_ && graphs_.has(requests_, width)) add(even, width, kGrades);
  }
  Sum graded = fixed_;
  if (widest_fixed_ == 0 || candidates_.empty()) add(graded, 0, kGrades);
  for (std::uint32_t grade = kGrades; grade-- > 0;) {
    graded = {graded.tokens + by_grade_[grade].tokens, graded.gain + by_grade_[grade].gain};
    if (by_grade_[grade].tokens > 0 && graphs_.is_beyond(graded.tokens)) add(graded, 0, grade);
  }
}

/// Most trials have about one draft more for each request than the best, or one less.
const DraftChoice::Candidate& DraftChoice::best_or_trial() {
  if (++rounds_ % kRoundsPerPlainStep == kRoundsToFirstPlainStep)
    return *std::ranges::min_element(candidates_, {}, &Candidate::tokens);
  const Candidate& best = *std::ranges::max_element(
      candidates_, {}, [](const Candidate& each) { return std::pair(each.tokens_per_s, -each.tokens); });
  const double direction = tries_more_next_ ? 1 : -1;
  const Candidate& trial = *std::ranges::min_element(candidates_, {}, [&](const Candidate& each) {
    const double distance = direction * (each.tokens - best.tokens);
    return std::pair(distance <= 0, std::abs(distance - requests_));
  });
  const double loss = 1 - trial.tokens_per_s / best.tokens_per_s;
  if (++rounds_since_trial_ < kLeastRoundsPerTrial || rounds_since_trial_ * kTrialShare < loss) return best;
  rounds_since_trial_ = 0;
  tries_more_next_ = !tries_more_next_;
  return trial;
}

std::uint32_t DraftChoice::choose(std::span<Offer> offers, const Timing& timing, Cadence cadence) {
  list_candidates(timing, cadence);
  const Candidate& chosen = best_or_trial();
  for (Offer& offer : offers) {
    const auto available = static_cast<std::uint32_t>(offer.chances.size());
    offer.count = offer.is_fixed ? available : std::min(chosen.width, available);
    for_each_likely(offer, [&](std::uint32_t place, float, std::uint32_t grade) {
      if (grade >= chosen.lowest_grade) offer.count = std::max(offer.count, place + 1);
    });
  }
  return chosen.width;
}

}  // namespace dspark::engine
