#pragma once

#include <memory>

#include "transport/server/connection.hpp"
#include "transport/tcp/uring.hpp"
#include "transport/wire/socket.hpp"

namespace dspark::transport {

struct TcpArrival {
  Socket socket;
  std::string peer;
  Scheme scheme = Scheme::tcp;
  MessageLimits granted;
  /// What admission has read of the first request.
  std::vector<std::byte> already_read;
  /// What the peer is owed once it has a seat.
  std::vector<std::byte> welcome;
};

/// On `ring` if there is one, else on plain socket calls.
std::unique_ptr<Connection> make_tcp_connection(TcpArrival arrival, Uring* ring);

}  // namespace dspark::transport
