// The first steps of every scheme that starts on the worker's TCP port. Both throw std::runtime_error with the cause.
#pragma once

#include "transport/client/link_factory.hpp"
#include "transport/wire/ofl.hpp"
#include "transport/wire/socket.hpp"

namespace dspark::transport {

Socket connect_socket(const Endpoint& endpoint, const SocketAddress& worker, const Deadline& deadline);

/// Sends an ofl hello, and gives the worker's half if it grants what was asked.
ofl::Hello shake_hands(const Socket& socket, const ofl::Handshake& hello, const Deadline& deadline);

}  // namespace dspark::transport
