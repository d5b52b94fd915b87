// `bench --serving`: how well a worker keeps up with the traffic of serving engines.
#pragma once

#include "tools/latency.hpp"
#include "tools/remote.hpp"
#include "tools/traffic.hpp"

namespace dspark::tools {

struct ServingOptions {
  std::uint32_t engines = 1;
  /// At once, in each engine. By default, its share of the worker's slots.
  std::optional<std::uint32_t> requests;
  TrafficShape traffic;
  /// From the end of an engine's round to the start of its next.
  Duration step = std::chrono::milliseconds{25};
  std::chrono::microseconds deadline = ClientOptions{}.deadline;
  /// Measured, once every request has started.
  Duration length = std::chrono::seconds{10};
};

struct ServingReport {
  struct Line {
    std::uint64_t asks = 0;
    double drafted_share = 0;
    double drafted_per_s = 0;
    double tokens_per_s = 0;
    /// Of the round that brings a request's first drafts. 0 if no request got that far.
    std::uint32_t first_draft_p50 = 0;
    std::uint32_t first_draft_p99 = 0;
    Latency wait;

    Line(std::span<const ServingTraffic::Tally> tallies, Duration length);
  };

  std::string endpoint;
  std::uint32_t requests = 0;
  RowFormat format;
  std::vector<Line> engines;
  Line total;
};

/// Throws std::runtime_error with the cause if an engine gets no session.
ServingReport bench_serving(Remote remote, const ServingOptions& options);

}  // namespace dspark::tools
