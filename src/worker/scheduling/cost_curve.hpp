#pragma once

#include <array>
#include <cstdint>

#include "base/clock.hpp"

namespace dspark::worker {

/// What a batch costs by its size, as measured: one point for each doubling of the size, and straight lines between.
class CostCurve {
 public:
  /// Until something is measured, each unit of size is taken to cost `guess`.
  explicit CostCurve(Duration guess) : guess_(guess) {}

  void record(std::uint32_t size, Duration took);
  /// Whether a batch of about this size has been measured.
  [[nodiscard]] bool knows(std::uint32_t size) const { return (known_ & 1U << index_of(size)) != 0; }
  [[nodiscard]] Duration predict(std::uint32_t size) const;
  /// The largest size up to `most` that takes at most `time`, which may be 0.
  [[nodiscard]] std::uint32_t largest_within(Duration time, std::uint32_t most) const;

 private:
  struct Point {
    double size = 0;
    double ns = 0;
  };

  static int index_of(std::uint32_t size);

  Duration guess_;
  std::array<Point, 32> points_;
  /// A bit for each point.
  std::uint32_t known_ = 0;
};

}  // namespace dspark::worker
