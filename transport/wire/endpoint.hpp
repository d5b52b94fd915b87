#pragma once

#include <optional>

#include "dspark/transport.hpp"
#include "transport/wire/address.hpp"

namespace dspark::transport {

/// [SCHEME://]HOST:PORT[?bind=IP&dev=NAME&gid=INDEX&tclass=N&max_req=BYTES&max_resp=BYTES]
struct Endpoint {
  /// Without one, the client takes the best that works.
  std::optional<Scheme> scheme;
  HostPort worker;
  std::optional<SocketAddress> bind;
  std::string device;
  std::optional<std::uint32_t> gid_index;
  std::uint8_t traffic_class = 0;
  std::optional<std::uint32_t> max_request_bytes;
  std::optional<std::uint32_t> max_reply_bytes;

  /// Throws ConfigError.
  static Endpoint parse(std::string_view text);
};

}  // namespace dspark::transport
