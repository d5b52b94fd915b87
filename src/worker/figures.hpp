// What a worker shows of itself. The data thread writes, and any thread reads without disturbing it.
#pragma once

#include <bit>
#include <string>
#include <vector>

#include "base/bytes.hpp"
#include "base/counter.hpp"

namespace dspark::worker {

/// Rounds, by a number of drafts.
class DraftCounts {
 public:
  void add(std::size_t drafts) { rounds_[drafts].add(); }

  [[nodiscard]] std::uint64_t rounds_with_at_least(std::size_t drafts) const {
    std::uint64_t total = 0;
    for (; drafts < rounds_.size(); ++drafts) total += rounds_[drafts].get();
    return total;
  }
  [[nodiscard]] std::uint64_t drafts() const {
    std::uint64_t total = 0;
    for (std::size_t drafts = 1; drafts < rounds_.size(); ++drafts) total += drafts * rounds_[drafts].get();
    return total;
  }

 private:
  std::array<Counter, 256> rounds_;
};

/// Written by the state machine.
struct Counters {
  Counter steps, step_frames, rows, drafted_requests, partial_windows;
  Counter new_sessions, rehellos, resets;
  /// Decode entries that report on the round before, by the drafts that were verified and that were accepted.
  DraftCounts verified, accepted;
  Counter bad_entries, stale_generation, failed_entries;
  Counter stale_seq, no_session, identity_mismatch, config_mismatch;
  Counter malformed_frames, malformed_steps, capacity_steps, internal_errors;
  /// Drafted entries by the number of positions returned.
  std::array<Counter, 256> n_out;
};

/// Of whoever has one of the worker's places for engines.
class EngineFigures {
 public:
  using Name = std::array<char, 48>;

  /// 0 while nobody has the place.
  Counter slots;
  /// The Scheme of the connection that holds its session, plus 1; 0 if that is not open.
  Counter scheme;
  Counter steps;
  /// Steps answered after their deadline, and those in which a decoding request got no drafts for want of time.
  Counter late_rounds, shed_rounds;
  /// As its decode entries report them.
  Counter verified_rounds, accepted_drafts;

  void set_name(const Name& name) {
    for (std::size_t i = 0; i < name_.size(); ++i) name_[i].set(std::bit_cast<Words>(name)[i]);
  }
  /// As the peer sent it. While it is being set, this may mix two names.
  [[nodiscard]] std::string name() const {
    Words words{};
    for (std::size_t i = 0; i < name_.size(); ++i) words[i] = name_[i].get();
    const auto name = std::bit_cast<Name>(words);
    return std::string(unpadded(name));
  }

 private:
  using Words = std::array<std::uint64_t, sizeof(Name) / sizeof(std::uint64_t)>;
  std::array<Counter, Words{}.size()> name_;
};

struct Figures {
  explicit Figures(std::size_t max_engines = 1) : engines(max_engines) {}

  [[nodiscard]] bool engine_connected() const {
    return std::any_of(engines.begin(), engines.end(), [](const auto& engine) { return engine.scheme.get() != 0; });
  }

  Counters counters;
  Histogram worker_us;
  /// Malformed frames of peers that were never admitted. The control thread writes this one.
  Counter malformed_greetings;
  std::vector<EngineFigures> engines;
  /// Those that are connected and would leave if the worker drained.
  Counter pooled_engines;
  /// Sessions taken from an engine that was still connected, and HELLOs that found no room.
  Counter takeovers, engines_turned_away;
  /// Steps that shared a batch with another engine's.
  Counter merged_steps;
  /// After a fault. The watchdog writes this one.
  Counter drafter_restarts;
};

/// Calls `visit(position, verified, accepted)` for each draft position, from 1, that has ever been verified.
template <typename Visit>
void for_each_position(const Counters& counters, Visit visit) {
  for (std::size_t position = 1;; ++position) {
    const std::uint64_t verified = counters.verified.rounds_with_at_least(position);
    if (verified == 0) return;
    visit(position, verified, counters.accepted.rounds_with_at_least(position));
  }
}

/// Calls `visit(name, value, is_failure)` for each counter, by its name in STATS.
template <typename Visit>
void for_each_counter(const Figures& figures, Visit visit) {
  const Counters& counters = figures.counters;
  visit("steps", counters.steps.get(), false);
  visit("step_frames", counters.step_frames.get(), false);
  visit("rows", counters.rows.get(), false);
  visit("drafted_requests", counters.drafted_requests.get(), false);
  visit("partial_windows", counters.partial_windows.get(), false);
  visit("new_sessions", counters.new_sessions.get(), false);
  visit("rehellos", counters.rehellos.get(), false);
  visit("resets", counters.resets.get(), false);
  visit("verified_rounds", counters.verified.rounds_with_at_least(1), false);
  visit("accepted_drafts", counters.accepted.drafts(), false);
  visit("takeovers", figures.takeovers.get(), false);
  visit("engines_turned_away", figures.engines_turned_away.get(), false);
  visit("merged_steps", figures.merged_steps.get(), false);
  visit("drafter_restarts", figures.drafter_restarts.get(), false);
  visit("bad_entries", counters.bad_entries.get(), true);
  visit("stale_generation", counters.stale_generation.get(), true);
  visit("failed_entries", counters.failed_entries.get(), true);
  visit("stale_seq", counters.stale_seq.get(), true);
  visit("no_session", counters.no_session.get(), true);
  visit("identity_mismatch", counters.identity_mismatch.get(), true);
  visit("config_mismatch", counters.config_mismatch.get(), true);
  visit("malformed_frames", counters.malformed_frames.get() + figures.malformed_greetings.get(), true);
  visit("malformed_steps", counters.malformed_steps.get(), true);
  visit("capacity_steps", counters.capacity_steps.get(), true);
  visit("internal_errors", counters.internal_errors.get(), true);
}

}  // namespace dspark::worker
