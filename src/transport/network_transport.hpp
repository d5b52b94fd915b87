#pragma once

#include "base/memory.hpp"
#include "dspark/network.hpp"
#include "transport/admission.hpp"
#include "transport/switchboard.hpp"

namespace dspark::transport {

/// Serves every scheme on the same ports. It sets the parts up, and leaves the work to Admission and Switchboard.
class NetworkTransport final : public Transport {
 public:
  /// Throws ConfigError for bad options. Nothing listens until `open`.
  NetworkTransport(NetworkOptions options, const Service& service);

  [[nodiscard]] std::size_t arena_bytes(MessageLimits limits) const override;
  void open(MessageLimits limits, const Arena& arena) override;

  std::optional<Request> receive() override { return switchboard_.receive(); }
  void send(std::size_t bytes) override { switchboard_.send(bytes); }
  void close(ConnectionId connection) override { switchboard_.close(connection); }
  void wake() override { switchboard_.wake(); }
  void protect(ConnectionId connection) override { switchboard_.protect(connection); }
  [[nodiscard]] bool is_open(ConnectionId connection) const override { return switchboard_.is_open(connection); }
  void shut_down() override;

  /// Both are known once it is open.
  [[nodiscard]] std::uint16_t port() const { return port_; }
  [[nodiscard]] const std::vector<std::string>& endpoints() const { return endpoints_; }

 private:
  bool offer_rdma(const SocketAddress& address);

  NetworkOptions options_;
  Service service_;
  AllowList allow_;
  std::uint16_t port_ = 0;
  std::vector<std::string> endpoints_;
  // Each of these may use the ones before it.
  Arena arena_;
  Mapping reply_buffers_;
  std::unique_ptr<Uring> ring_;
  std::unique_ptr<RdmaService> rdma_;
  Handover handover_;
  Switchboard switchboard_;
  std::optional<Admission> admission_;
};

/// Throws ConfigError if a transport with these options could not listen now.
void check_options(const NetworkOptions& options);

/// The memory that a worker with these settings locks.
std::size_t locked_bytes(MessageLimits limits, std::uint32_t max_connections);

}  // namespace dspark::transport
