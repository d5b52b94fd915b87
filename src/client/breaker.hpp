#pragma once

#include <cstdint>

namespace dspark::client {

/// Stops a failing worker from costing the engine a deadline on every round.
class Breaker {
 public:
  /// Asked once per round.
  bool allows_round() {
    if (rounds_to_skip_ == 0) return true;
    --rounds_to_skip_;
    return false;
  }

  void on_success() { failures_ = 0; }
  void on_failure() {
    if (failures_ < kFailuresToOpen) ++failures_;
    if (failures_ == kFailuresToOpen) rounds_to_skip_ = kRoundsOpen;
  }
  void allow_probe() { rounds_to_skip_ = 0; }

 private:
  static constexpr std::uint32_t kFailuresToOpen = 3;
  static constexpr std::uint32_t kRoundsOpen = 256;

  std::uint32_t failures_ = 0;
  std::uint32_t rounds_to_skip_ = 0;
};

}  // namespace dspark::client
