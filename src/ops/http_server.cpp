#include "ops/http_server.hpp"

#include <fmt/format.h>

#include "base/setting_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"

namespace dspark::ops {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxPeers = 32;
/// Well under `kMaxPeers`, so that a flood cannot push a newcomer out before it has been read a few times.
constexpr int kAcceptsPerTurn = 4;
constexpr std::size_t kMaxRequestBytes = 16 << 10;
constexpr Duration kPeerTimeLimit = 5s;

}  // namespace

transport::Socket listen_for_http(std::string_view host_port) {
  int error = 0;
  for (const transport::SocketAddress& address : transport::HostPort::parse(host_port).resolve()) {
    if (auto listener = transport::listen_on(address)) return std::move(*listener);
    error = errno;
    // A name may also stand for an address of a family that this machine lacks.
    if (error != EADDRNOTAVAIL && error != EAFNOSUPPORT) break;
  }
  throw SettingError({"metrics"},
                     fmt::format("cannot serve metrics on {}: {}; choose a free port on an address of this machine",
                                 host_port, errno_text(error)));
}

HttpServer::HttpServer(std::string_view host_port, transport::AllowList allow, Pages pages)
    : allow_(std::move(allow)),
      pages_(std::move(pages)),
      listener_(listen_for_http(host_port)),
      thread_(start_thread("dspark-http", [this] {
        for (wait_for_events(); !is_readable(stop_.fd()); wait_for_events()) {
          accept_peers();
          peers_.remove_if([this](Peer& peer) { return !advance(peer); });
        }
      })) {}

std::uint16_t HttpServer::port() const { return transport::SocketAddress::local_of(listener_.fd()).port(); }

void HttpServer::wait_for_events() {
  const bool accepting = Clock::now() >= accept_again_at_;
  Time deadline = accepting ? kNever : accept_again_at_;
  std::vector<pollfd> fds = {{stop_.fd(), POLLIN, 0}, {accepting ? listener_.fd() : -1, POLLIN, 0}};
  for (const Peer& peer : peers_) {
    fds.push_back({peer.socket.fd(), static_cast<short>(peer.unsent.empty() ? POLLIN : POLLOUT), 0});
    deadline = std::min(deadline, peer.deadline);
  }
  poll_until(fds, deadline);
}

void HttpServer::accept_peers() {
  for (int i = 0; i < kAcceptsPerTurn; ++i) {
    transport::SocketAddress peer;
    socklen_t size = sizeof(sockaddr_storage);
    Fd fd(::accept4(listener_.fd(), peer.get(), &size, SOCK_CLOEXEC));
    if (!fd) {
      // With no descriptor left, the listener stays readable.
      if (errno != EAGAIN && errno != ECONNABORTED) accept_again_at_ = Clock::now() + 100ms;
      return;
    }
    if (!allow_.allows(peer.ip())) continue;
    if (peers_.size() == kMaxPeers) peers_.pop_front();
    peers_.push_back({transport::Socket(std::move(fd)), Clock::now() + kPeerTimeLimit});
  }
}

bool HttpServer::advance(Peer& peer) const {
  if (Clock::now() >= peer.deadline) return false;
  if (peer.unsent.empty()) {
    std::array<char, 4096> piece{};
    const auto bytes = peer.socket.receive_some(std::as_writable_bytes(std::span(piece)));
    if (!bytes) return false;
    peer.request.append(piece.data(), *bytes);
    if (!is_whole_request(peer.request)) return peer.request.size() < kMaxRequestBytes;
    peer.unsent = respond_to(peer.request, pages_);
  }
  const auto bytes = peer.socket.send_some(std::as_bytes(std::span(peer.unsent)));
  return bytes && !peer.unsent.erase(0, *bytes).empty();
}

}  // namespace dspark::ops
