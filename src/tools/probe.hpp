#pragma once

#include "tools/latency.hpp"
#include "tools/remote.hpp"

namespace dspark::tools {

struct ProbeOptions {
  std::uint32_t count = 100;
  /// Takes the session, to draft once and fetch STATS.
  bool hello = false;
};

struct ProbeReport {
  struct Session {
    std::vector<std::int32_t> ids;
    std::vector<float> confidences;
    std::uint32_t worker_us = 0;
    std::string stats_json;
  };

  std::string endpoint;
  Latency ping;
  /// Nothing if the worker cannot tell.
  std::optional<protocol::Offer> offer;
  std::optional<Session> session;
};

/// Throws std::runtime_error with the cause.
ProbeReport probe(Remote remote, const ProbeOptions& options);

}  // namespace dspark::tools
