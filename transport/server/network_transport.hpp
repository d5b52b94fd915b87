#pragma once

#include "base/memory.hpp"
#include "dspark/network.hpp"
#include "transport/server/admission.hpp"
#include "transport/server/poller.hpp"

namespace dspark::transport {

/// Serves every scheme on the same ports. It sets the parts up, and leaves the work to Admission and Poller.
class NetworkTransport final : public Transport {
 public:
  /// Throws ConfigError for bad options. Nothing listens until `open`.
  NetworkTransport(NetworkOptions options, const Service& service);

  [[nodiscard]] std::size_t arena_bytes(MessageLimits limits) const override;
  void open(MessageLimits limits, const Arena& arena) override;

  std::optional<Request> receive() override { return poller_.receive(); }
  std::optional<Request> poll() override { return poller_.poll(); }
  void send(ConnectionId connection, std::size_t bytes) override { poller_.send(connection, bytes); }
  void close(ConnectionId connection) override { poller_.close(connection); }
  void wake() override { poller_.wake(); }
  void set_holds_session(ConnectionId connection, bool holds) override { poller_.set_holds_session(connection, holds); }
  [[nodiscard]] bool is_open(ConnectionId connection) const override { return poller_.is_open(connection); }
  void shut_down() override;

  /// Both are known once it is open.
  [[nodiscard]] std::uint16_t port() const { return port_; }
  [[nodiscard]] const std::vector<std::string>& endpoints() const { return endpoints_; }

 private:
  NetworkOptions options_;
  Service service_;
  AllowList allow_;
  std::shared_ptr<const Key> key_;
  std::uint16_t port_ = 0;
  std::vector<std::string> endpoints_;
  // Each of these members may use the ones above it, so their order matters.
  Arena arena_;
  Mapping reply_buffers_;
  Acceptors acceptors_;
  Handover handover_;
  Poller poller_;
  std::optional<Admission> admission_;
};

/// Throws ConfigError if a transport with these options could not listen now.
void check_options(const NetworkOptions& options);

/// The memory that a worker with these settings locks.
std::size_t locked_bytes(MessageLimits limits, std::size_t max_connections);

}  // namespace dspark::transport
