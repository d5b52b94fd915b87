#include "transport/medium.hpp"

#include <fmt/format.h>

#include "base/setting_error.hpp"
#include "transport/server/acceptor.hpp"
#include "transport/tcp/tcp_connection.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace dspark::transport {
namespace {

constexpr std::array<SchemeInfo, 2> kTcpSchemes = {{
    {.id = Scheme::tcp, .name = "tcp"},
    {.id = Scheme::o1tcp, .name = "o1tcp", .preference = 10},
}};

std::unique_ptr<Uring> make_ring(const NetworkOptions& options) {
  // io_uring costs a microsecond or two a round, but a polling pass over sockets costs a system call for each. It wins
  // from eight engines on, which is this many connections by default.
  constexpr std::uint32_t kConnectionsForUring = 11;
  const bool is_automatic = options.tcp_io == TcpIo::automatic;
  if (is_automatic ? connection_limit(options) < kConnectionsForUring : options.tcp_io == TcpIo::sockets)
    return nullptr;
  try {
    return std::make_unique<Uring>(2 * connection_limit(options));
  } catch (const std::runtime_error& error) {
    if (is_automatic) return nullptr;
    throw SettingError({"tcp_io"}, fmt::format("{}; use sockets here", error.what()));
  }
}

class TcpAcceptor final : public Acceptor {
 public:
  explicit TcpAcceptor(const NetworkOptions& options) : ring_(make_ring(options)) {}

  void open(MessageLimits limits, const std::vector<MutableBytes>& /*buffers*/) override { limits_ = limits; }
  Offer offer(const SocketAddress& /*address*/) override { return {{Scheme::tcp, Scheme::o1tcp}}; }

  std::unique_ptr<Connection> accept(const GreetedPeer& peer) override {
    if (peer.hello && peer.hello->backend != ofl::Backend::tcp) return nullptr;
    const auto copy_of = [](Bytes bytes) { return std::vector(bytes.begin(), bytes.end()); };
    TcpArrival arrival{std::move(*peer.socket), peer.address, Scheme::tcp, limits_, copy_of(peer.already_read), {}};
    if (peer.hello) {
      arrival.scheme = Scheme::o1tcp;
      arrival.granted = peer.hello->limits;
      arrival.welcome = copy_of(bytes_of(ofl::make_grant(*peer.hello)));
    }
    return make_tcp_connection(std::move(arrival), ring_.get());
  }

  void begin_pass() override {
    if (ring_) ring_->turn();
  }

 private:
  std::unique_ptr<Uring> ring_;
  MessageLimits limits_;
};

std::unique_ptr<Acceptor> make_tcp_acceptor(const NetworkOptions& options) {
  return std::make_unique<TcpAcceptor>(options);
}

}  // namespace

Medium tcp_medium() { return {kTcpSchemes, make_tcp_acceptor, make_tcp_link_factory}; }

}  // namespace dspark::transport
