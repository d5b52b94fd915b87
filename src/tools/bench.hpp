#pragma once

#include "tools/latency.hpp"
#include "tools/remote.hpp"
#include "tools/retries.hpp"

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
  /// Rounds stay due at the cadence however late the last one was, and each counts from when it was due.
  bool open_loop = false;
};

struct BenchReport {
  struct Result {
    Shape shape;
    std::size_t row_bytes = 0;
    /// Each round's total, in the order in which they ran.
    std::vector<Duration> samples;
    Latency total;
    /// As the worker reports it, and what that leaves of each round. Both are empty for a PING.
    Latency worker;
    Latency rest;
    double rounds_per_s = 0;
    /// Those that were due before the last one had ended. None without a cadence.
    std::uint32_t late_rounds = 0;
  };

  std::chrono::system_clock::time_point began;
  BenchOptions options;
  Spec spec;
  Mode mode = Mode::greedy;
  /// The one in use, and why better ones were passed over.
  std::string endpoint;
  Scheme scheme{};
  transport::Path path;
  RetryCounters::Counts retries;
  /// The shapes that finished.
  std::vector<Result> results;
  /// Why the next one did not; empty if all did.
  std::string error;
};

/// Throws std::runtime_error with the cause if no shape finishes.
BenchReport bench(Remote remote, const BenchOptions& options);

}  // namespace dspark::tools
