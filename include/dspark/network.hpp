#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dspark {

enum class TcpIo { automatic, uring, sockets };
enum class RdmaUse { automatic, require, off };

/// The settings of the built-in transport. Each is the `dsparkd serve` flag of the same name.
struct NetworkOptions {
  /// HOST:PORT. Port 0 picks a free one.
  std::vector<std::string> listen = {"127.0.0.1:18620"};
  /// The networks that may connect, in CIDR notation. Empty lets all in, which off loopback takes a key.
  std::vector<std::string> allow;
  TcpIo tcp_io = TcpIo::automatic;
  RdmaUse rdma = RdmaUse::automatic;
  std::string rdma_device;
  std::optional<std::uint32_t> gid_index;
  std::uint8_t traffic_class = 0;
  /// 2 to 128. By default, three more than the server's `max_engines`.
  std::optional<std::uint32_t> max_connections;
  /// How long the data thread keeps polling after a request before it sleeps.
  std::chrono::milliseconds spin{500};
  /// A shared secret, without which no peer is served. Empty for none.
  std::string key_file = {};
  /// Of RDMA packets, 0 to 15.
  std::uint8_t service_level = 0;
};

}  // namespace dspark
