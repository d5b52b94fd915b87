#pragma once

#include <algorithm>
#include <atomic>

#include "base/clock.hpp"

namespace dspark::worker {

/// Tells when the whole process stood still, as under SIGSTOP or a spent CPU quota, by a steady tick that comes late.
/// It sees every stall that outlasts the longest gap between ticks, and only some of the shorter ones.
class Stalls {
 public:
  explicit Stalls(Duration interval) : longest_gap_(interval + std::chrono::milliseconds{20}) {}

  /// For the one thread that ticks.
  void tick(Time now) {
    if (now - ticked_at_.load() > longest_gap_) {
      began_at_ = ticked_at_.load();
      ended_at_ = now;
    }
    ticked_at_ = now;
  }

  /// How much of the last stall came after `since`. For any thread, also one that wakes before the ticking one does.
  [[nodiscard]] Duration time_since(Time since, Time now) const {
    const Time ticked_at = ticked_at_;
    if (now - ticked_at > longest_gap_) return now - std::max(since, ticked_at);
    return std::max(ended_at_.load() - std::max(since, began_at_.load()), Duration{});
  }

 private:
  Duration longest_gap_;
  std::atomic<Time> ticked_at_{Clock::now()};
  /// The ticks around the last stall.
  std::atomic<Time> began_at_{Time{}};
  std::atomic<Time> ended_at_{Time{}};
};

}  // namespace dspark::worker
