#pragma once

#include <set>

#include "tools/checked_engine.hpp"

namespace dspark::tools {

/// The kinds of round, in the order of their cycle.
enum class Traffic { prefix, burst, cut, oversubscribe, idle, rollback };
inline constexpr std::array<std::string_view, 6> kTrafficNames = {"prefix",        "burst", "cut",
                                                                  "oversubscribe", "idle",  "rollback"};

struct HammerOptions {
  static constexpr std::uint64_t kDefaultRounds = 30;

  /// It ends at whichever of these comes first, and after `kDefaultRounds` with neither.
  std::optional<std::uint64_t> rounds;
  std::optional<Duration> duration;
  std::uint64_t seed = 1;
  std::set<Traffic> skip;
  Duration idle = std::chrono::seconds{12};
  bool expect_hash = false;
  /// So many run side by side, with seeds from `seed` up.
  std::uint32_t engines = 1;
};

struct HammerReport {
  enum class Verdict { clean, corrupt, bad_baseline, worker_lost };

  Verdict verdict = Verdict::clean;
  std::string endpoint;
  std::uint64_t seed = 0;
  /// Those that ran to the end of their canary. Any other verdict than `clean` arose in the next one, or the baseline.
  std::uint64_t rounds_checked = 0;
  Tally tally;
  /// The rest is empty if it is clean.
  std::string stage;
  std::string cause;
  std::vector<std::string> actions;
};

/// Of several engines, gives the first that is not clean, or else their sums.
/// Throws std::runtime_error for bad options, or if it never gets a session.
HammerReport hammer(const Remote& remote, const HammerOptions& options);

}  // namespace dspark::tools
