// What a worker shows of itself. The data thread writes, and any thread reads without disturbing it.
#pragma once

#include <string_view>

#include "base/counter.hpp"

namespace dspark::worker {

/// Written by the state machine.
struct Counters {
  Counter steps, step_frames, rows, drafted_requests, partial_windows;
  Counter new_sessions, rehellos, resets;
  /// Decode entries that report on the round before, and the drafts that they show to have been accepted.
  Counter verified_rounds, accepted_drafts;
  Counter bad_entries, stale_generation, failed_entries;
  Counter stale_seq, no_session, identity_mismatch, config_mismatch;
  Counter malformed_frames, malformed_steps, capacity_steps, internal_errors;
  /// Drafted entries by the number of positions returned.
  std::array<Counter, 256> n_out;
  /// 0 before any HELLO.
  Counter session;
};

struct Figures {
  Counters counters;
  Histogram worker_us;
  /// Malformed frames of peers that were never admitted. The control thread writes this one.
  Counter malformed_greetings;
  /// The Scheme of the connection that holds the session, plus 1; 0 if it is not open.
  Counter engine_scheme;
};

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
  visit("verified_rounds", counters.verified_rounds.get(), false);
  visit("accepted_drafts", counters.accepted_drafts.get(), false);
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
