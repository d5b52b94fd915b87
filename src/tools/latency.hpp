#pragma once

#include <span>
#include <vector>

#include "base/clock.hpp"

namespace dspark::tools {

constexpr double in_us(Duration time) { return std::chrono::duration<double, std::micro>(time).count(); }
constexpr double in_ms(Duration time) { return std::chrono::duration<double, std::milli>(time).count(); }

/// Exact order statistics of some times, in microseconds.
class Latency {
 public:
  struct Bin {
    double below_us = 0;
    std::size_t count = 0;
  };

  /// The lowest and the highest that a figure was.
  struct Range {
    double lowest_us = 0;
    double highest_us = 0;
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

/// How a quantile varies between the fifths of a run, which is that run's noise. Needs at least one time.
Latency::Range quantile_range(std::span<const Duration> in_order, double fraction);

}  // namespace dspark::tools
