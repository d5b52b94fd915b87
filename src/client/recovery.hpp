// The client's whole policy for a worker that fails, as a state machine with no I/O and no clock.
//
// It is closed, and rounds are sent; or it is open, and rounds are skipped. When the pause ends, one round probes: a
// good one closes it, and a failure opens it again, for twice as long. Two things open it:
//
//  - Three failed rounds with no good one between them.
//  - Too much wasted waiting. A worker that is merely slow answers the rounds that catch up, which have the longer
//    deadline, so its failures may never come in a row. The pause is then long enough to spread the waste thin.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "base/clock.hpp"

namespace dspark::client {

class Recovery {
 public:
  /// What the round that missed its deadline was for.
  enum class Missed {
    decode,
    /// It caught up on more rows than it had to, so the next round can be smaller.
    large_piece,
    smallest_piece,
  };

  /// Asked once per round.
  bool allows_round();
  /// True once each time that it opens, which is when a client of a pool looks for another worker.
  bool take_opening() { return std::exchange(opened_, false); }

  /// `on_time` says that it drafted within the deadline of a decode round.
  void round_answered(Duration waited, bool on_time);
  void round_timed_out(Duration waited, Missed missed);
  /// For any other failure.
  void round_failed();

  /// `windows_kept` is nothing if the worker cannot tell.
  void link_made(bool worker_may_have_changed, std::optional<bool> windows_kept);

 private:
  static constexpr std::uint32_t kFirstPauseRounds = 8;

  void open();

  std::uint32_t rounds_to_skip_ = 0;
  std::uint32_t next_pause_rounds_ = kFirstPauseRounds;
  bool opened_ = false;
  std::uint32_t failures_in_a_row_ = 0;
  bool last_failure_was_timeout_ = false;
  /// Waiting that gave nothing, less what each round is allowed; and the longest wait that is part of it.
  Duration wasted_{};
  Duration longest_wasted_{};
  /// The waits since a decode round was missed, until one is on time. They too were wasted if the next is missed.
  std::optional<Duration> waited_since_miss_;
};

}  // namespace dspark::client
