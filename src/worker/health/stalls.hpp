#pragma once

#include <atomic>

#include "base/clock.hpp"

namespace dspark::worker {

/// Tells when the whole process stood still, as under SIGSTOP or a spent CPU quota, by a steady tick that comes late.
/// It sees every stall that outlasts the tick's interval, and only some of the shorter ones.
class Stalls {
 public:
  explicit Stalls(Duration interval) : longest_gap_(interval + std::chrono::milliseconds{20}) {}

  /// For the one thread that ticks.
  void tick(Time now) {
    ended_at_ = last_end(now);
    ticked_at_ = now;
  }

  /// For any thread, also one that wakes before the ticking one does. The clock's epoch if there has been no stall.
  [[nodiscard]] Time last_end(Time now) const {
    return now - ticked_at_.load() > longest_gap_ ? now : ended_at_.load();
  }

 private:
  Duration longest_gap_;
  std::atomic<Time> ticked_at_{Clock::now()};
  std::atomic<Time> ended_at_{Time{}};
};

}  // namespace dspark::worker
