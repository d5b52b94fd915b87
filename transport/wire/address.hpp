#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace dspark::transport {

/// IPv6, or IPv4 mapped into it. That is also how RoCE v2 makes a GID of an address.
using Ip = std::array<std::uint8_t, 16>;

std::string to_string(const Ip& ip);

class SocketAddress {
 public:
  SocketAddress() = default;
  explicit SocketAddress(const sockaddr* address);
  static SocketAddress local_of(int socket);
  static SocketAddress peer_of(int socket);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t size() const;
  [[nodiscard]] int family() const { return storage_.ss_family; }
  [[nodiscard]] Ip ip() const;
  [[nodiscard]] std::uint16_t port() const;
  void set_port(std::uint16_t port);
  [[nodiscard]] bool is_wildcard() const;
  [[nodiscard]] bool is_loopback() const;
  /// HOST:PORT, with an IPv6 host in brackets.
  [[nodiscard]] std::string text() const;

 private:
  sockaddr_storage storage_{};
};

struct HostPort {
  std::string host;
  std::uint16_t port = 0;

  /// Throws ConfigError.
  static HostPort parse(std::string_view text);
  /// At least one address, or ConfigError.
  [[nodiscard]] std::vector<SocketAddress> resolve() const;
  /// Whether all of those are.
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] std::string text() const;
};

class AllowList {
 public:
  /// Throws ConfigError unless each is an address or a network in CIDR notation.
  explicit AllowList(const std::vector<std::string>& networks);

  /// An empty list allows everyone.
  [[nodiscard]] bool allows(const Ip& ip) const;

 private:
  struct Network {
    Ip ip;
    unsigned prefix_bits;
  };
  std::vector<Network> networks_;
};

}  // namespace dspark::transport
