#pragma once

#include <memory>

#include "transport/endpoint.hpp"
#include "transport/link.hpp"
#include "transport/ofl.hpp"
#include "transport/tcp/socket.hpp"

// All of these throw std::runtime_error with the cause.
namespace dspark::transport {

Socket connect_socket(const Endpoint& endpoint, const Deadline& deadline);

/// Sends an ofl hello, and gives the worker's half if it grants what was asked.
ofl::Hello shake_hands(const Socket& socket, const ofl::Handshake& hello, const Deadline& deadline);

/// `scheme` is tcp or o1tcp.
std::unique_ptr<Link> dial_tcp(Scheme scheme, const Endpoint& endpoint, const LinkShape& shape,
                               const Deadline& deadline);

}  // namespace dspark::transport
