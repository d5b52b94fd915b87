#pragma once

#include <vector>

#include "base/clock.hpp"

namespace dspark::tools {

/// Exact order statistics of some times, in microseconds.
class Latency {
 public:
  struct Bin {
    double below_us = 0;
    std::size_t count = 0;
  };

  Latency() = default;
  explicit Latency(std::vector<Duration> times);

  [[nodiscard]] std::size_t count() const { return sorted_.size(); }
  /// The smallest time that at least this fraction does not exceed. Needs at least one time.
  [[nodiscard]] double quantile_us(double fraction) const;
  /// Two bins to a doubling, from the shortest time to the longest.
  [[nodiscard]] std::vector<Bin> histogram() const;

 private:
  std::vector<Duration> sorted_;
};

}  // namespace dspark::tools
