#pragma once

#include "base/memory.hpp"
#include "tools/target.hpp"
#include "transport/client/dialer.hpp"

namespace dspark::tools {

/// Connections that never say HELLO, and so leave the engine's session alone. Failures throw std::runtime_error.
class BareConnection {
 public:
  explicit BareConnection(const Target& target);

  /// Gives the endpoint in use, and why better ones were passed over.
  std::string connect();
  /// The time of one round trip.
  Duration ping();
  /// Sends this share of a STEP with one window of rows, and then kills the connection.
  void cut_off_request(double share);

 private:
  Geometry geometry_;
  Duration timeout_;
  Mapping rows_;
  transport::Dialer dialer_;
  std::unique_ptr<transport::Link> link_;
  std::uint64_t last_seq_ = 0;
};

}  // namespace dspark::tools
