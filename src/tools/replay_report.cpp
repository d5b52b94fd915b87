#include <fmt/format.h>

#include "tools/replay.hpp"

namespace dspark::tools {
namespace {

using ReplayJson = nlohmann::ordered_json;

Verdicts engines_verdicts(const Recording& recording) {
  Verdicts verdicts;
  for (const RecordedRequest& request : recording.requests) {
    for (const engine::RecordedRound& round : request.rounds) verdicts.add_round(round.verified, round.accepted);
  }
  return verdicts;
}

ReplayJson verdicts_json(const Verdicts& verdicts) {
  return {{"rounds", verdicts.rounds()},
          {"accepted_length", verdicts.rounds() > 0 ? ReplayJson(verdicts.accepted_length()) : ReplayJson()},
          {"verified_by_position", verdicts.verified},
          {"accepted_by_position", verdicts.accepted}};
}

ReplayJson times_json(const Latency& times) {
  if (times.count() == 0) return nullptr;
  return {{"p50", times.quantile_us(0.5)}, {"p99", times.quantile_us(0.99)}};
}

std::string length_cell(const Verdicts& verdicts) {
  return verdicts.rounds() == 0 ? "-" : fmt::format("{:.2f}", verdicts.accepted_length());
}

/// As a share of all rounds, so that a column adds up to its accepted length less 1.
std::string position_cell(const Verdicts& verdicts, std::size_t place) {
  if (place >= verdicts.verified.size()) return "-";
  return fmt::format("{:.1f} %",
                     100 * static_cast<double>(verdicts.accepted[place]) / static_cast<double>(verdicts.rounds()));
}

std::string time_cell(const Latency& times, double quantile) {
  return times.count() == 0 ? "-" : fmt::format("{:.3f} ms", times.quantile_us(quantile) / 1000);
}

}  // namespace

std::string replay_text(const Recording& recording, std::span<const Replayed> workers) {
  const Verdicts recorded = engines_verdicts(recording);
  std::string text = fmt::format("{} requests", recording.requests.size());
  text += recording.skipped_files > 0
              ? fmt::format(", without {} files that cannot be read\n\n", recording.skipped_files)
              : "\n\n";
  const auto add_row = [&](const std::string& label, const std::string& engines_cell, const auto& cell_of) {
    text += fmt::format("{:<24}{:>9}", label, engines_cell);
    for (const Replayed& worker : workers) {
      if (worker.error.empty())
        text += fmt::format("  {:>{}}", cell_of(worker), std::max<std::size_t>(worker.endpoint.size(), 12));
    }
    text += '\n';
  };
  add_row("", "engine", [](const Replayed& worker) { return worker.endpoint; });
  add_row("accepted length", "-", [](const Replayed& worker) { return length_cell(worker.own_rounds); });
  add_row("in the engine's rounds", length_cell(recorded),
          [](const Replayed& worker) { return length_cell(worker.engines_rounds); });
  std::size_t positions = recorded.verified.size();
  for (const Replayed& worker : workers) positions = std::max(positions, worker.own_rounds.verified.size());
  for (std::size_t place = 0; place < positions; ++place) {
    add_row(fmt::format("accepted at position {}", place + 1), position_cell(recorded, place),
            [&](const Replayed& worker) { return position_cell(worker.own_rounds, place); });
  }
  add_row("step time, median", "-", [](const Replayed& worker) { return time_cell(worker.step_time, 0.5); });
  add_row("step time, p99", "-", [](const Replayed& worker) { return time_cell(worker.step_time, 0.99); });
  add_row("round trip, median", "-", [](const Replayed& worker) { return time_cell(worker.round_trip, 0.5); });
  for (const Replayed& worker : workers) {
    if (worker.short_prompts == 0) continue;
    text += fmt::format("\n{} may do better: for {} requests, it would read more of the prompt than was recorded.\n",
                        worker.endpoint, worker.short_prompts);
  }
  return text;
}

ReplayJson replay_json(const Recording& recording, std::span<const Replayed> workers) {
  ReplayJson report{{"requests", recording.requests.size()},
                    {"skipped_files", recording.skipped_files},
                    {"engine", verdicts_json(engines_verdicts(recording))}};
  for (const Replayed& worker : workers) {
    ReplayJson& entry = report["workers"].emplace_back(ReplayJson{{"endpoint", worker.endpoint}});
    if (!worker.error.empty()) {
      entry["error"] = worker.error;
      continue;
    }
    entry.update(verdicts_json(worker.own_rounds));
    entry["engines_rounds"] = verdicts_json(worker.engines_rounds);
    entry["short_prompts"] = worker.short_prompts;
    entry["step_us"] = times_json(worker.step_time);
    entry["round_trip_us"] = times_json(worker.round_trip);
  }
  return report;
}

}  // namespace dspark::tools
