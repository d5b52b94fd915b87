#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "dspark/network.hpp"
#include "transport/server/connection.hpp"
#include "transport/wire/ofl.hpp"
#include "transport/wire/socket.hpp"

namespace dspark::transport {

inline constexpr std::uint32_t kMaxConnections = 128;

/// `max_connections`, or by default one for each engine and three for tools and newcomers.
inline std::uint32_t connection_limit(const NetworkOptions& options, std::uint32_t engines = 1) {
  return options.max_connections.value_or(engines + 3);
}

/// A peer that has sent a valid greeting to the TCP port.
struct GreetedPeer {
  Socket* socket = nullptr;
  std::string address;
  /// Nothing if it began with a plain frame, whose first bytes are then in `already_read`.
  std::optional<ofl::Hello> hello;
  Bytes already_read;
};

/// The worker's end of one medium. It must outlive the connections that it makes. Once the transport is open, the
/// control thread makes every call but `begin_pass`.
class Acceptor {
 public:
  struct Offer {
    std::vector<Scheme> schemes;
    /// Whether serving them has locked the buffers in memory.
    bool locked_buffers = false;
  };

  Acceptor() = default;
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  virtual ~Acceptor() = default;

  /// In place of `open`: throws what `offer` would, as far as that can be told without buffers.
  virtual void check_address(const SocketAddress& /*address*/) {}
  /// Every seat's buffers lie in `buffers`.
  virtual void open(MessageLimits limits, const std::vector<MutableBytes>& buffers) = 0;
  /// Starts serving on an address of the TCP port. Throws ConfigError if the options demand what it cannot do.
  virtual Offer offer(const SocketAddress& address) = 0;

  /// Takes the peer's socket, or gives null if its greeting is for another medium. To refuse the peer, it leaves the
  /// socket and throws the reason. If it takes the socket and gives null, it has served the peer in full.
  virtual std::unique_ptr<Connection> accept(const GreetedPeer& peer) = 0;

  /// For a medium with listeners of its own: `handle_events` is due when the descriptor is readable or the time has
  /// come, and gives the peers that ask to connect.
  [[nodiscard]] virtual int event_fd() const { return -1; }
  [[nodiscard]] virtual Time next_due() const { return kNever; }
  virtual std::vector<std::unique_ptr<Connection>> handle_events() { return {}; }

  /// The data thread calls it before each pass over the connections, for work that they share.
  virtual void begin_pass() {}
};

using Acceptors = std::vector<std::unique_ptr<Acceptor>>;

}  // namespace dspark::transport
