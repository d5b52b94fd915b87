// What the rest of a worker sees of RDMA. No verbs type shows here, so it also builds without rdma-core.
#pragma once

#include <memory>
#include <vector>

#include "dspark/network.hpp"
#include "transport/connection.hpp"
#include "transport/ofl.hpp"
#include "transport/tcp/socket.hpp"

namespace dspark::transport {

/// Used by the control thread. It must outlive the connections that it makes.
class RdmaService {
 public:
  RdmaService() = default;
  RdmaService(const RdmaService&) = delete;
  RdmaService& operator=(const RdmaService&) = delete;
  virtual ~RdmaService() = default;

  /// Registers the buffers with the address's device and listens there. Gives the schemes that work, or throws
  /// std::runtime_error with the reason that none does.
  virtual std::vector<Scheme> offer(const SocketAddress& address) = 0;

  /// Takes the socket, or leaves it and throws the reason for a refusal.
  virtual std::unique_ptr<Connection> accept_ofl(Socket& socket, const std::string& peer, const ofl::Hello& hello) = 0;

  /// Call `handle_events` when the descriptor is readable or the time has come.
  [[nodiscard]] virtual int event_fd() const { return -1; }
  [[nodiscard]] virtual Time next_retry() const { return kNever; }
  /// Gives the peers that ask to connect over rdma://.
  virtual std::vector<std::unique_ptr<Connection>> handle_events() { return {}; }
};

std::unique_ptr<RdmaService> make_rdma_service(const NetworkOptions& options, MessageLimits limits,
                                               std::vector<MutableBytes> buffers);

}  // namespace dspark::transport
