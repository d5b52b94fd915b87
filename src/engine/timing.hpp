#pragma once

#include <optional>

#include "base/clock.hpp"
#include "engine/step_cost.hpp"

namespace dspark::engine {

/// How the target and the drafter share the time.
enum class Cadence {
  /// The target decodes, and never waits.
  no_drafts,
  /// It waits for each round.
  one_group,
  /// It verifies half of the requests while the other half is drafted.
  two_groups,
};

struct StepTime {
  std::uint32_t requests = 0;
  std::uint32_t tokens = 0;
  Duration target_time{};
  /// The step continues a request of an earlier one, so the engine was not idle before it.
  bool continues = false;
  Time ended_at;
};

/// What a step did for its requests.
struct Progress {
  /// The requests that were past their prefill, the tokens that they ran, and how many of those stood.
  std::uint32_t decoding_requests = 0;
  std::uint32_t tokens_run = 0;
  std::uint32_t tokens_kept = 0;
};

/// What a step took, and what as much progress would have taken with no drafter.
struct Gain {
  Duration taken{};
  Duration undrafted{};
};

/// What has been measured of the engine and the worker, and what follows for a step that has not been tried.
class Timing {
 public:
  void step_ran(const StepTime& step, Cadence cadence);
  void round_ended(std::uint32_t requests, Duration time);

  /// For a step that directly follows the last one that ran. With no drafter, `batch` requests would decode at once,
  /// one token each, and the step's prompts would run beside them.
  [[nodiscard]] Gain gain_of(const StepTime& step, const Progress& progress, std::uint32_t batch) const;
  /// From the end of one step to the end of the next.
  [[nodiscard]] double period_s(Cadence cadence, double requests, double tokens) const;

 private:
  [[nodiscard]] double with_wait_s(Cadence cadence, double requests, double target_s) const;
  [[nodiscard]] double overhead_s(Cadence cadence) const;

  StepCost target_;
  // Running means of the rounds.
  double round_s_ = 0;
  double round_requests_ = 0;
  /// For each cadence, what a period takes beyond the target and the wait: the engine's own work on the host.
  std::array<std::optional<double>, 3> overhead_s_;
  Cadence cadence_ = Cadence::one_group;
  std::uint64_t steps_in_cadence_ = 0;
  Time last_ended_at_;
};

}  // namespace dspark::engine
