#pragma once

#include "client/spin_policy.hpp"
#include "tools/remote.hpp"
#include "transport/client/dialer.hpp"

namespace dspark::tools {

/// Connections that never say HELLO, and so leave the engine's session alone. Failures throw std::runtime_error.
class BareConnection {
 public:
  /// Only a connection `for_steps` needs the remote's spec, and can cut off a request.
  explicit BareConnection(const Remote& remote, bool for_steps = false);

  /// Gives the endpoint in use, and why better ones were passed over.
  std::string connect();
  /// Once connected.
  [[nodiscard]] const transport::Link& link() const { return *link_; }
  /// The time of one round trip.
  Duration ping();
  /// Nothing if the worker cannot tell.
  std::optional<protocol::Offer> ask_offer();
  /// Sends this share of a large STEP, and then kills the connection.
  void cut_off_request(double share);

 private:
  Geometry geometry_;
  std::uint32_t row_count_;
  Duration timeout_;
  std::vector<std::byte> rows_;
  transport::Dialer dialer_;
  std::unique_ptr<transport::Link> link_;
  client::SpinPolicy spin_{ClientOptions{}.spin};
  std::uint64_t last_seq_ = 0;
};

}  // namespace dspark::tools
