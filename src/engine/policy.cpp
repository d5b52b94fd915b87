#include "engine/policy.hpp"

#include <algorithm>
#include <utility>

namespace dspark::engine {
namespace {

/// In rounds.
constexpr double kGainMemory = 4;

/// Enough for a hiccup, or for the worker to catch up after a pause.
constexpr double kLostStepsToPause = 8;
constexpr double kGainToResume = 1.05;
/// A pause doubles after a probe that failed, which cost next to nothing. It quadruples, and further, after a spell of
/// drafting that was too short to have paid for the steps that it lost.
constexpr std::uint32_t kShortestPause = 32, kLongestPauseAfterProbe = 512, kLongestPause = 2048;
constexpr std::uint64_t kShortSpellSteps = 256;
/// A probe ends after so many rounds with drafts, or so many in all.
constexpr std::uint32_t kDraftedProbeRounds = 8, kMostProbeRounds = 32;

/// Changing the groups costs part of a step, and their times must then be measured.
constexpr std::uint64_t kLeastStepsInGroups = 16;
constexpr double kGainToRegroup = 1.03;
/// A forecast for the other groups rests on steps of another size. If it comes close, they get a trial now and then.
constexpr double kCloseEnoughToTry = 0.85;
constexpr std::uint64_t kStepsToFirstTrial = 32, kStepsBetweenTrials = 1024;

Cadence other_groups(Cadence cadence) {
  return cadence == Cadence::one_group ? Cadence::two_groups : Cadence::one_group;
}

}  // namespace

Policy::Policy(const EngineOptions& options)
    : groups_(options.groups),
      acceptance_(options.max_drafts),
      choice_(options.max_drafts, Graphs(options.graph_requests)),
      gains_(options.max_drafts),
      steps_to_group_trial_(kStepsToFirstTrial) {
  fix_drafts(options.drafts);
}

void Policy::fix_drafts(std::optional<std::uint32_t> drafts) {
  fixed_drafts_ = drafts;
  acceptance_.doubt();
  has_gains_ = false;
  pause_steps_ = 0;
  change_to(drafts == 0U ? Cadence::no_drafts : Cadence::one_group);
}

void Policy::change_to(Cadence cadence) {
  cadence_ = cadence;
  choice_.cadence_changed();
  steps_in_cadence_ = 0;
  lost_steps_ = 0;
}

/// At the best number of drafts, if every request had the same.
Policy::Forecast Policy::forecast(Cadence cadence, double decoding) const {
  const double requests = cadence == Cadence::two_groups ? decoding / 2 : decoding;
  const std::size_t most = std::min<std::size_t>(fixed_drafts_.value_or(gains_.size()), gains_.size());
  Forecast best;
  double gain = 1;
  for (std::uint32_t drafts = 0; drafts <= (cadence == Cadence::no_drafts ? 0 : most); ++drafts) {
    gain += drafts > 0 ? gains_[drafts - 1] : 0;
    const double tokens = requests * (1 + drafts);
    const Graphs& graphs = choice_.graphs();
    if (fixed_drafts_ ? drafts != most : !graphs.has(requests, drafts) && !graphs.is_beyond(tokens)) continue;
    const double period_s = timing_.period_s(cadence, requests, tokens);
    if (requests * gain / period_s > best.tokens_per_s) best = {requests * gain / period_s, period_s};
  }
  return best;
}

bool Policy::allows(Cadence cadence, std::uint32_t decoding) const {
  const bool can_have_two = decoding >= 2 && groups_ != 1U;
  return cadence == Cadence::two_groups ? can_have_two : !can_have_two || groups_ != 2U;
}

Cadence Policy::best_drafting_cadence(std::uint32_t decoding) const {
  const auto rate = [&](Cadence cadence) {
    return allows(cadence, decoding) ? forecast(cadence, decoding).tokens_per_s : 0;
  };
  return rate(Cadence::two_groups) > rate(Cadence::one_group) ? Cadence::two_groups : Cadence::one_group;
}

void Policy::step_ran(const StepTime& step, std::uint32_t decoding) {
  timing_.step_ran(step, cadence_);
  acceptance_.learn();
  if (decoding == 0 || fixed_drafts_ == 0U) return;
  if (cadence_ == Cadence::no_drafts) return consider_resuming(decoding);
  ++steps_drafting_;
  consider_other_groups(decoding);
  if (!fixed_drafts_ && has_gains_) consider_pausing(decoding);
}

void Policy::consider_other_groups(std::uint32_t decoding) {
  const Cadence other = other_groups(cadence_);
  if (!allows(cadence_, decoding)) return change_to(other);
  if (!allows(other, decoding) || !has_gains_) return;
  steps_to_group_trial_ -= steps_to_group_trial_ > 0 ? 1 : 0;
  if (++steps_in_cadence_ < kLeastStepsInGroups) return;
  const double ratio = forecast(other, decoding).tokens_per_s / forecast(cadence_, decoding).tokens_per_s;
  const bool is_better = ratio > (std::exchange(is_group_trial_, false) ? 1 : kGainToRegroup);
  is_group_trial_ = !is_better && steps_to_group_trial_ == 0 && ratio > kCloseEnoughToTry;
  if (!is_better && !is_group_trial_) return;
  steps_to_group_trial_ = kStepsBetweenTrials;
  change_to(other);
}

void Policy::consider_pausing(std::uint32_t decoding) {
  const Forecast plain = forecast(Cadence::no_drafts, decoding);
  const Forecast drafting = forecast(cadence_, decoding);
  const double loss = (1 - drafting.tokens_per_s / plain.tokens_per_s) * drafting.period_s / plain.period_s;
  lost_steps_ = std::max(0.0, lost_steps_ + loss);
  if (lost_steps_ < kLostStepsToPause) return;
  const bool was_short = steps_drafting_ < kShortSpellSteps;
  pause(std::clamp(was_short ? 4 * pause_steps_ : 0, kShortestPause, kLongestPause));
}

void Policy::pause(std::uint32_t steps) {
  change_to(Cadence::no_drafts);
  pause_steps_ = steps_to_probe_ = steps;
  probe_rounds_ = drafted_probe_rounds_ = 0;
  steps_drafting_ = 0;
}

void Policy::consider_resuming(std::uint32_t decoding) {
  if (steps_to_probe_ > 0) {
    if (--steps_to_probe_ == 0) acceptance_.doubt();
    return;
  }
  if (drafted_probe_rounds_ < kDraftedProbeRounds && probe_rounds_ < kMostProbeRounds) return;
  const Cadence best = best_drafting_cadence(decoding);
  if (forecast(best, decoding).tokens_per_s > kGainToResume * forecast(Cadence::no_drafts, decoding).tokens_per_s) {
    return change_to(best);
  }
  pause(std::max(pause_steps_, std::min(2 * pause_steps_, kLongestPauseAfterProbe)));
}

void Policy::round_ended(std::span<const Offer> offers, std::uint32_t requests, Duration time) {
  if (requests == 0) return;
  timing_.round_ended(requests, time);
  choice_.survey(offers, requests);
  const double memory = std::exchange(has_gains_, true) ? kGainMemory : 1;
  for (std::size_t place = 0; place < gains_.size(); ++place) {
    gains_[place] += (choice_.gains()[place] / requests - gains_[place]) / memory;
  }
  if (!is_probing()) return;
  ++probe_rounds_;
  drafted_probe_rounds_ += offers.empty() ? 0 : 1;
}

void Policy::round_skipped() {
  for (double& gain : gains_) gain -= gain / kGainMemory;
}

std::uint32_t Policy::choose(std::span<Offer> offers, std::uint32_t requests) {
  if (offers.empty()) return 0;
  choice_.survey(offers, requests);
  return choice_.choose(offers, timing_, cadence_ == Cadence::no_drafts ? Cadence::one_group : cadence_);
}

}  // namespace dspark::engine
