#pragma once

#include <cstdint>

#include "base/clock.hpp"

namespace dspark::client {

/// An engine without drafts adds one row a round, so a smaller piece would never catch up.
inline constexpr std::uint32_t kSmallestPieceRows = 2;

/// How many rows a round may catch up on, beside its decoding.
struct CatchUpBudget {
  /// If that lets a slot draft now, which is worth going near the deadline for.
  std::uint32_t whole_rows = 0;
  /// Otherwise.
  std::uint32_t piece_rows = 0;
};

/// Learns how long rounds take, as a fixed time plus a time for each row caught up. That is the link's time, and the
/// drafter's too if the worker does not keep to deadlines by itself. It has no clock. Until it has seen a cost it
/// assumes none, so a prompt that fits the deadline is not cut up.
class Pacer {
 public:
  [[nodiscard]] CatchUpBudget budget(Duration deadline) const;
  /// What the fixed time leaves of the deadline.
  [[nodiscard]] Duration room(Duration deadline) const {
    return Duration{static_cast<Duration::rep>(room_ns(deadline))};
  }

  void round_answered(std::uint32_t catch_up_rows, Duration took, Duration deadline);
  /// How many of the round's catch-up rows the worker has taken.
  void rows_taken(std::uint32_t taken, std::uint32_t sent);
  void round_timed_out(std::uint32_t catch_up_rows, Duration deadline);

 private:
  static constexpr double kMostRows = 1 << 30;

  [[nodiscard]] double room_ns(Duration deadline) const;

  /// The time of a round that catches up on `fixed_rows_`, which is none or the smallest piece.
  double fixed_ns_ = 0;
  std::uint32_t fixed_rows_ = 0;
  double per_row_ns_ = 0;
  /// How many rows the worker is thought to have room for.
  double welcome_rows_ = kMostRows;
};

}  // namespace dspark::client
