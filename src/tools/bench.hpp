#pragma once

#include "tools/latency.hpp"
#include "tools/remote.hpp"

namespace dspark::tools {

/// A round of `requests` entries with `rows` new rows each. No requests is a PING.
struct Shape {
  std::uint32_t requests = 0;
  std::uint32_t rows = 0;

  /// "ping" or "4x5". Throws ConfigError.
  static Shape parse(std::string_view text);
  [[nodiscard]] std::string name() const;

  bool operator==(const Shape&) const = default;
};

struct BenchOptions {
  /// If empty: from PING to four whole windows, as far as the geometry allows.
  std::vector<Shape> shapes;
  /// For each shape.
  std::uint32_t rounds = 1000;
  std::uint32_t warmup = 20;
  /// From the start of one timed round to the start of the next; 0 for back to back.
  std::chrono::microseconds cadence{0};
};

struct BenchReport {
  struct Result {
    Shape shape;
    /// The one that was timed. Each shape connects anew, and a bare endpoint may get another transport each time.
    std::string endpoint;
    std::size_t row_bytes = 0;
    Latency total;
    /// As the worker reports it, and what that leaves of each round. Both are empty for a PING.
    Latency worker;
    Latency rest;
  };

  std::vector<Result> results;
};

/// Throws std::runtime_error with the cause if any round fails.
BenchReport bench(Remote remote, const BenchOptions& options);

}  // namespace dspark::tools
