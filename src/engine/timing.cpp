#include "engine/timing.hpp"

#include <algorithm>
#include <utility>

namespace dspark::engine {
namespace {

/// In rounds or steps.
constexpr double kRoundMemory = 4, kOverheadMemory = 16, kUnusedOverheadMemory = 256;
/// An engine follows a new cadence only after the steps that it has planned ahead.
constexpr std::uint64_t kStepsToSettle = 4;

double in_seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

void Timing::step_ran(const StepTime& step, Cadence cadence) {
  const double target_s = in_seconds(step.target_time);
  const double interval_s = in_seconds(step.ended_at - std::exchange(last_ended_at_, step.ended_at));
  steps_in_cadence_ = std::exchange(cadence_, cadence) == cadence ? steps_in_cadence_ + 1 : 0;
  if (target_s <= 0) return;
  target_.add(step.requests, step.tokens, target_s);
  if (!step.continues || steps_in_cadence_ < kStepsToSettle) return;

  const double expected_s = with_wait_s(cadence, step.requests, target_s);
  std::optional<double>& current = overhead_s_.at(static_cast<std::size_t>(cadence));
  const double before_s = current.value_or(0);
  const double mean_s =
      before_s + std::clamp(interval_s - expected_s - before_s, -expected_s, expected_s) / kOverheadMemory;
  current = mean_s;
  // Otherwise one bad spell would rule a cadence out for good.
  for (std::optional<double>& other : overhead_s_) {
    if (other) *other += (mean_s - *other) / kUnusedOverheadMemory;
  }
}

void Timing::round_ended(std::uint32_t requests, Duration time) {
  const double memory = round_requests_ == 0 ? 1 : kRoundMemory;
  round_s_ += (in_seconds(time) - round_s_) / memory;
  round_requests_ += (requests - round_requests_) / memory;
}

double Timing::with_wait_s(Cadence cadence, double requests, double target_s) const {
  if (cadence == Cadence::no_drafts || round_requests_ == 0) return target_s;
  // Half of a round is taken to grow with its requests. Far beyond those seen that is hopeful, so that it gets tried.
  const double round_s = round_s_ * (1 + std::min(requests / round_requests_, 2.0)) / 2;
  return cadence == Cadence::one_group ? target_s + round_s : std::max(target_s, round_s);
}

double Timing::overhead_s(Cadence cadence) const {
  const double current_s = overhead_s_.at(static_cast<std::size_t>(cadence_)).value_or(0);
  return std::max(overhead_s_.at(static_cast<std::size_t>(cadence)).value_or(current_s), 0.0);
}

double Timing::period_s(Cadence cadence, double requests, double tokens) const {
  return with_wait_s(cadence, requests, target_.seconds(requests, tokens)) + overhead_s(cadence);
}

Gain Timing::gain_of(const StepTime& step, const Progress& progress, std::uint32_t batch) const {
  if (!target_.is_known() || step.target_time <= Duration{} || progress.decoding_requests == 0) return {};
  const double plain_steps = static_cast<double>(progress.tokens_kept) / batch;
  const double plain_step_s = target_.seconds(batch, batch);
  const double prompts_s =
      target_.seconds(batch + step.requests - progress.decoding_requests, batch + step.tokens - progress.tokens_run) -
      plain_step_s;
  // Whatever slowed the target in this step would have done so with no drafter too.
  const double slowdown = in_seconds(step.target_time) / target_.seconds(step.requests, step.tokens);
  const std::chrono::duration<double> undrafted(slowdown * (plain_steps * plain_step_s + prompts_s) +
                                                plain_steps * overhead_s(Cadence::no_drafts));
  return {step.ended_at - last_ended_at_, std::chrono::round<Duration>(undrafted)};
}

}  // namespace dspark::engine
