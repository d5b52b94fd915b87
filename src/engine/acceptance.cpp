#include "engine/acceptance.hpp"

#include <algorithm>
#include <utility>

namespace dspark::engine {
namespace {

/// In rounds.
constexpr float kLevelMemory = 256, kPlaceMemory = 16;
/// In verdicts: how much the guess counts that an estimate starts from.
constexpr float kLevelPrior = 2, kPlacePrior = 1;

}  // namespace

Acceptance::Acceptance(std::uint32_t max_drafts) : places_(max_drafts) { estimate(); }

std::size_t Acceptance::level_of(Confidence confidence) {
  return confidence ? static_cast<std::size_t>(std::clamp<float>(*confidence * kLevels, 0, kLevels - 1)) : kLevels;
}

float Acceptance::chance(std::uint32_t place, Confidence confidence) const {
  return std::min(1.0F, levels_[level_of(confidence)].estimate * places_[place].estimate);
}

void Acceptance::judge(std::uint32_t place, Confidence confidence, bool stood) {
  Tally& level = levels_[level_of(confidence)];
  level.stood += stood ? 1 : 0;
  level.weight += 1;
  places_[place].stood += stood ? 1 : 0;
  places_[place].weight += level.estimate;
  has_verdicts_ = true;
}

void Acceptance::learn() {
  if (!std::exchange(has_verdicts_, false)) return;
  estimate();
  for (Tally& level : levels_) level.scale(1 - 1 / kLevelMemory);
  for (Tally& place : places_) place.scale(1 - 1 / kPlaceMemory);
}

void Acceptance::doubt() {
  for (Tally& level : levels_) level.scale(kLevelPrior / std::max(level.weight, kLevelPrior));
  for (Tally& place : places_) place = {};
  estimate();
}

void Acceptance::estimate() {
  for (std::size_t i = 0; i < levels_.size(); ++i) {
    // Hopeful, since a drafter without confidences gives 0, and only drafts that are verified teach much.
    const float guess = 0.5F + 0.5F * static_cast<float>(std::min(i, kLevels - 1)) / kLevels;
    levels_[i].estimate = (levels_[i].stood + kLevelPrior * guess) / (levels_[i].weight + kLevelPrior);
  }
  float guess = 1;
  for (Tally& place : places_) {
    place.estimate = (place.stood + kPlacePrior * guess) / (place.weight + kPlacePrior);
    guess = place.estimate;
  }
}

}  // namespace dspark::engine
