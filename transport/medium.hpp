// What a medium, such as TCP or RDMA, gives to the two ends. CONTRIBUTING.md says how to add one.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "dspark/network.hpp"
#include "dspark/transport.hpp"

namespace dspark::transport {

class Acceptor;
class LinkFactory;
struct Endpoint;
struct LinkShape;

struct SchemeInfo {
  Scheme id = Scheme::custom;
  std::string_view name;
  /// An endpoint without a scheme tries those above 0, from the highest down.
  int preference = 0;
  /// Its handshake does not show that the path carries full packets, so an endpoint without a scheme sends one first.
  bool needs_probe = false;
  /// Its rows cross the network outside TLS, so with a key it is used only if the endpoint names it.
  bool bypasses_tls = false;
  /// If set, an endpoint without a scheme tries it only where this is true.
  bool (*may_reach)(const Endpoint& endpoint) = nullptr;
};

struct Medium {
  std::span<const SchemeInfo> schemes;
  /// The worker's end. Throws ConfigError for bad options.
  std::unique_ptr<Acceptor> (*make_acceptor)(const NetworkOptions& options) = nullptr;
  /// The client's end.
  std::unique_ptr<LinkFactory> (*make_link_factory)(const Endpoint& endpoint, const LinkShape& shape) = nullptr;
};

/// The table in media.cpp.
std::span<const Medium> media();
/// The schemes of every medium, in the table's order.
const std::vector<SchemeInfo>& schemes();
/// For a scheme that is in no medium, an entry named "custom".
const SchemeInfo& scheme_info(Scheme scheme);

}  // namespace dspark::transport
