// Plays a recording's requests to a worker. A draft stands if it equals the token that the target went on to choose.
#pragma once

#include <nlohmann/json.hpp>

#include "tools/latency.hpp"
#include "tools/recording.hpp"
#include "tools/remote.hpp"

namespace dspark::tools {

struct ReplayOptions {
  /// How many are in each step.
  std::uint32_t requests = 1;
  /// The most drafts in a round. By default, all that the worker makes.
  std::optional<std::uint32_t> drafts;
};

/// Counts drafts by their position in a round.
struct Verdicts {
  std::vector<std::uint64_t> verified;
  std::vector<std::uint64_t> accepted;

  void add_round(std::size_t verified_drafts, std::size_t accepted_drafts);
  [[nodiscard]] std::uint64_t rounds() const { return verified.empty() ? 0 : verified.front(); }
  /// Tokens per round, the target's own included. Needs a round.
  [[nodiscard]] double accepted_length() const;
};

struct Replayed {
  std::string endpoint;
  /// If this is not empty, the rest is.
  std::string error = {};
  /// If every draft were verified, so that each round began where this drafter's last one ended.
  Verdicts own_rounds = {};
  /// At the engine's anchors, and with as many drafts as it verified.
  Verdicts engines_rounds = {};
  /// Requests for which the drafter would have read more of the prompt than was recorded.
  std::size_t short_prompts = 0;
  /// Of the steps that bring no prompt: in the worker, and there and back.
  Latency step_time = {};
  Latency round_trip = {};
};

/// Trouble with this worker, or a drafter that needs what was not recorded, becomes the result's `error`.
Replayed replay(const Recording& recording, const Remote& remote, const ReplayOptions& options);

/// Both put the engine's own figures first.
std::string replay_text(const Recording& recording, std::span<const Replayed> workers);
nlohmann::ordered_json replay_json(const Recording& recording, std::span<const Replayed> workers);

}  // namespace dspark::tools
