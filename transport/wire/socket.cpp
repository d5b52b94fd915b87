#include "transport/wire/socket.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

namespace dspark::transport {
namespace {

void set_option(int fd, int level, int name, int value) { ::setsockopt(fd, level, name, &value, sizeof value); }

/// BBR paces a burst out, and a request is one burst. Any other choice of the machine's stands.
void avoid_pacing(int fd) {
  std::array<char, 16> name{};
  socklen_t size = name.size();
  if (::getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name.data(), &size) != 0 || !unpadded(name).starts_with("bbr"))
    return;
  // Every user may choose reno.
  for (const std::string_view other : {"cubic", "reno"}) {
    if (::setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, other.data(), static_cast<socklen_t>(other.size())) == 0) return;
  }
}

}  // namespace

std::uint32_t Socket::mtu_bytes() const {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.tcpi_pmtu;
}

void Socket::shut_down() const {
  if (fd_) ::shutdown(fd(), SHUT_RDWR);
}

std::optional<std::size_t> Socket::receive_some(MutableBytes into) const {
  if (tls_) return tls_->receive_some(into);
  const ssize_t result = ::recv(fd(), into.data(), into.size(), MSG_DONTWAIT);
  return result == 0 ? std::nullopt : bytes_moved(result);
}

std::optional<std::size_t> Socket::send_some(Bytes bytes) const {
  if (tls_) return tls_->send_some(bytes);
  return bytes_moved(::send(fd(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL));
}

std::optional<std::size_t> bytes_moved(ssize_t result) {
  if (result >= 0) return static_cast<std::size_t>(result);
  if (errno == EAGAIN || errno == EINTR) return 0;
  return {};
}

void tune_socket(int fd) {
  set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  avoid_pacing(fd);
  // A peer whose machine has died is noticed after 30 s: by probes if the connection is idle, and else by what it has
  // not acknowledged, which the kernel would repeat for a quarter of an hour.
  set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 30'000);
}

std::optional<Socket> bind_to(const SocketAddress& address) {
  Fd fd(::socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd) return {};
  set_option(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family() == AF_INET6) set_option(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, 1);
  tune_socket(fd.get());  // Accepted sockets inherit it.
  if (::bind(fd.get(), address.get(), address.size()) != 0) return {};
  return Socket(std::move(fd));
}

bool start_listening(const Socket& socket) { return ::listen(socket.fd(), SOMAXCONN) == 0; }

std::optional<Socket> listen_on(const SocketAddress& address) {
  std::optional<Socket> socket = bind_to(address);
  if (!socket || !start_listening(*socket)) return {};
  return socket;
}

}  // namespace dspark::transport
