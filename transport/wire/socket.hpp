#pragma once

#include <optional>

#include "base/bytes.hpp"
#include "base/fd.hpp"
#include "transport/wire/address.hpp"
#include "transport/wire/tls.hpp"

namespace dspark::transport {

/// A TCP socket that ends with its owner, even if a forked process holds a copy of the descriptor.
class Socket {
 public:
  Socket() = default;
  explicit Socket(Fd fd) : fd_(std::move(fd)) {}
  Socket(Socket&&) noexcept = default;
  Socket& operator=(Socket other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(tls_, other.tls_);
    return *this;
  }
  ~Socket() { shut_down(); }

  [[nodiscard]] int fd() const { return fd_.get(); }
  /// Any thread may call it. Operations in progress end, and nothing more is sent.
  void shut_down() const;

  /// The path's, as the kernel knows it; 0 if it does not.
  [[nodiscard]] std::uint32_t mtu_bytes() const;

  /// From now on all bytes go through `tls`. False if that is null.
  bool secure(std::unique_ptr<Tls> tls) { return (tls_ = std::move(tls)) != nullptr; }
  /// Null in clear.
  [[nodiscard]] Tls* tls() const { return tls_.get(); }
  [[nodiscard]] bool is_in_handshake() const { return tls_ && !tls_->is_established(); }

  /// Neither waits. They give the bytes moved, which may be 0, or nothing if the connection has ended.
  [[nodiscard]] std::optional<std::size_t> receive_some(MutableBytes into) const;
  [[nodiscard]] std::optional<std::size_t> send_some(Bytes bytes) const;

  /// For the few bytes of a handshake, which an empty socket buffer always has room for.
  [[nodiscard]] bool send_whole(Bytes bytes) const { return send_some(bytes) == bytes.size(); }

 private:
  Fd fd_;
  std::unique_ptr<Tls> tls_;
};

/// Turns the result of a non-blocking send or receive into bytes moved, or nothing on an error.
std::optional<std::size_t> bytes_moved(ssize_t result);

/// Sets the options that every connection of ours has, at either end.
void tune_socket(int fd);

/// A non-blocking socket that has its port but still refuses connections, or nothing with errno set.
std::optional<Socket> bind_to(const SocketAddress& address);
/// False with errno set.
bool start_listening(const Socket& socket);
/// Both of those.
std::optional<Socket> listen_on(const SocketAddress& address);

}  // namespace dspark::transport
