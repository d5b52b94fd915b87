// Whether drafting pays, and in which cadence. It has no I/O and no clock, and is told what was measured.
//
// For each cadence it predicts the engine's tokens a second, from the drafts that recent rounds brought and from
// `Timing`. Drafting pauses once it has lost a few steps' worth against no drafts. A pause ends with a probe: rounds
// for a few requests, which nobody waits for and whose drafts are only compared with the tokens that the target goes on
// to choose. So a probe takes none of the target's time.
#pragma once

#include "dspark/engine_core.hpp"
#include "engine/acceptance.hpp"
#include "engine/draft_choice.hpp"

namespace dspark::engine {

class Policy {
 public:
  static constexpr std::uint32_t kProbedRequests = 16;

  explicit Policy(const EngineOptions& options);

  /// Nothing to let the policy choose.
  void fix_drafts(std::optional<std::uint32_t> drafts);
  [[nodiscard]] std::optional<std::uint32_t> fixed_drafts() const { return fixed_drafts_; }

  [[nodiscard]] Cadence cadence() const { return cadence_; }
  [[nodiscard]] bool is_probing() const { return cadence_ == Cadence::no_drafts && steps_to_probe_ == 0; }
  Acceptance& acceptance() { return acceptance_; }

  /// `decoding` counts the engine's requests that are past their prefill, in this step or not.
  void step_ran(const StepTime& step, std::uint32_t decoding);
  /// Ask before `step_ran`, and only for a step that directly follows the last one.
  [[nodiscard]] Gain gain_of(const StepTime& step, const Progress& progress, std::uint32_t decoding) const {
    const std::uint32_t others = cadence_ == Cadence::two_groups ? decoding : 0;
    return timing_.gain_of(step, progress, std::max(progress.decoding_requests, others));
  }
  /// For a round that reached the worker. `requests` wanted drafts and could have had them, and `offers` got some.
  void round_ended(std::span<const Offer> offers, std::uint32_t requests, Duration time);
  /// For a round that did not, because the client's breaker is open.
  void round_skipped();
  /// Sets the counts of the offers, for a step of so many requests. Gives the number to pad each to, or 0.
  std::uint32_t choose(std::span<Offer> offers, std::uint32_t requests);

 private:
  struct Forecast {
    double tokens_per_s = 0;
    double period_s = 0;
  };

  [[nodiscard]] Forecast forecast(Cadence cadence, double decoding) const;
  [[nodiscard]] bool allows(Cadence cadence, std::uint32_t decoding) const;
  [[nodiscard]] Cadence best_drafting_cadence(std::uint32_t decoding) const;
  void consider_pausing(std::uint32_t decoding);
  void consider_other_groups(std::uint32_t decoding);
  void consider_resuming(std::uint32_t decoding);
  void pause(std::uint32_t steps);
  void change_to(Cadence cadence);

  std::optional<std::uint32_t> fixed_drafts_;
  std::optional<std::uint32_t> groups_;
  Acceptance acceptance_;
  Timing timing_;
  DraftChoice choice_;
  /// For each place in a block, a running mean of the tokens that a request gains by verifying that draft.
  std::vector<double> gains_;
  bool has_gains_ = false;

  Cadence cadence_ = Cadence::one_group;
  std::uint64_t steps_in_cadence_ = 0;
  std::uint64_t steps_drafting_ = 0;
  /// What drafting has lost since it last gained, in steps without drafts.
  double lost_steps_ = 0;
  bool is_group_trial_ = false;
  std::uint64_t steps_to_group_trial_;

  std::uint32_t pause_steps_ = 0;
  std::uint32_t steps_to_probe_ = 0;
  std::uint32_t probe_rounds_ = 0;
  std::uint32_t drafted_probe_rounds_ = 0;
};

}  // namespace dspark::engine
