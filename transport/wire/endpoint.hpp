#pragma once

#include <optional>

#include "dspark/transport.hpp"
#include "transport/wire/address.hpp"
#include "transport/wire/priority.hpp"
#include "transport/wire/tls.hpp"

namespace dspark::transport {

/// [SCHEME://]HOST:PORT[?bind=IP&dev=NAME&gid=INDEX&tclass=N&sl=N&max_req=BYTES&max_resp=BYTES]
struct Endpoint {
  /// Without one, the client takes the best that works.
  std::optional<Scheme> scheme;
  HostPort worker;
  std::optional<SocketAddress> bind;
  std::string device;
  std::optional<std::uint32_t> gid_index;
  Priority priority;
  std::optional<std::uint32_t> max_request_bytes;
  std::optional<std::uint32_t> max_reply_bytes;
  /// Not part of the text. With one, every scheme begins inside TLS.
  std::shared_ptr<const Key> key;

  /// Throws ConfigError.
  static Endpoint parse(std::string_view text);
};

/// Of a list with commas between them. Throws ConfigError if one is bad.
std::vector<std::string> split_endpoints(std::string_view list);
/// If its name has several addresses of one family, an endpoint for each address of either family. Otherwise itself.
std::vector<std::string> expand_endpoint(const std::string& endpoint);

}  // namespace dspark::transport
