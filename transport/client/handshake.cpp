#include "transport/client/handshake.hpp"

#include "base/text.hpp"

namespace dspark::transport {
namespace {

/// 0 or an errno.
int try_connect(int fd, const Endpoint& endpoint, const SocketAddress& address, const Deadline& deadline) {
  tune_socket(fd);
  if (endpoint.bind && ::bind(fd, endpoint.bind->get(), endpoint.bind->size()) != 0) return errno;
  if (::connect(fd, address.get(), address.size()) != 0 && errno != EINPROGRESS) return errno;
  if (!deadline.wait_for({fd, POLLOUT, 0})) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  ::getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size);
  // Retrying a closed local port can make a socket connect to itself, and take the port from the restarting worker.
  return error == 0 && SocketAddress::local_of(fd).text() == address.text() ? ECONNREFUSED : error;
}

Socket connect_in_clear(const Endpoint& endpoint, const SocketAddress& worker, const Deadline& deadline) {
  Fd fd(::socket(worker.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int error = fd ? try_connect(fd.get(), endpoint, worker, deadline) : errno;
  if (error == 0) return Socket(std::move(fd));
  if (error == ENETUNREACH || error == EADDRNOTAVAIL || error == EAFNOSUPPORT || error == EINVAL)
    throw NoRoute(errno_text(error));
  throw std::runtime_error(errno_text(error) + (error == ECONNREFUSED ? " (is the worker running there?)" : ""));
}

/// False if the worker refuses this secret, or does not have it.
bool prove_key(const Socket& socket, const Deadline& deadline) {
  for (;;) {
    const Tls::Handshake state = socket.tls()->shake_hands();
    if (state == Tls::Handshake::done || state == Tls::Handshake::failed) return state == Tls::Handshake::done;
    if (!deadline.wait_for(
            {socket.fd(), static_cast<short>(state == Tls::Handshake::wants_read ? POLLIN : POLLOUT), 0})) {
      throw std::runtime_error("the TLS handshake got no answer in time (does the worker have a key?)");
    }
  }
}

}  // namespace

Socket connect_socket(const Endpoint& endpoint, const SocketAddress& worker, const Deadline& deadline) {
  if (!endpoint.key) return connect_in_clear(endpoint, worker, deadline);
  for (std::size_t secret = 0; secret < endpoint.key->secret_count(); ++secret) {
    Socket socket = connect_in_clear(endpoint, worker, deadline);
    if (socket.secure(endpoint.key->connect(socket.fd(), secret)) && prove_key(socket, deadline)) return socket;
  }
  throw std::runtime_error("the worker has another key, or none; give both the same key file");
}

ofl::Hello shake_hands(const Socket& socket, const ofl::Handshake& hello, const Deadline& deadline) {
  if (!socket.send_whole(bytes_of(hello))) throw std::runtime_error("the worker closed the connection");
  ofl::Handshake ack;
  for (MutableBytes missing = std::as_writable_bytes(std::span(&ack, 1)); !missing.empty();) {
    if (!deadline.wait_for({socket.fd(), POLLIN, 0})) throw std::runtime_error("the ofl hello got no answer in time");
    const auto bytes = socket.receive_some(missing);
    if (!bytes)
      throw std::runtime_error("the worker closed the connection at the ofl hello (see its log; it may need a key)");
    missing = missing.subspan(*bytes);
  }
  if (!ack.header.is(ofl::Kind::hello_ack)) throw std::runtime_error("the peer does not speak ofl");
  if (ack.hello.status != 0) throw std::runtime_error("refused: " + printable(unpadded(ack.hello.text)));
  const MessageLimits asked = hello.hello.limits;
  if (ack.hello.limits.request_bytes < asked.request_bytes || ack.hello.limits.reply_bytes < asked.reply_bytes) {
    throw std::runtime_error("the worker granted less than was asked; lower max_req or max_resp");
  }
  return ack.hello;
}

}  // namespace dspark::transport
