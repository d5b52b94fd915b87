#pragma once

#include <algorithm>

#include "base/clock.hpp"

namespace dspark::client {

/// Polls for a reply only while that pays. It does not if replies take longer than the polling lasts: then the drafter
/// is slow, or the worker needs the very core that is being polled on.
class SpinPolicy {
 public:
  explicit SpinPolicy(Duration spin) : spin_(spin) {}

  /// How long the next wait polls before it sleeps.
  [[nodiscard]] Duration next() const { return waits_to_skip_ == 0 ? spin_ : Duration{}; }

  void waited(Duration took) {
    constexpr std::uint32_t kMostSkipped = 1024;
    if (waits_to_skip_ > 0) {
      --waits_to_skip_;
    } else if (took <= spin_) {
      next_skip_ = 0;
    } else {
      waits_to_skip_ = next_skip_;
      next_skip_ = std::min(4 * next_skip_ + 1, kMostSkipped);
    }
  }

 private:
  Duration spin_;
  std::uint32_t waits_to_skip_ = 0;
  std::uint32_t next_skip_ = 0;
};

}  // namespace dspark::client
