#include "transport/network_transport.hpp"

#include <system_error>

#include "base/text.hpp"
#include "dspark/error.hpp"

namespace dspark::transport {
namespace {

constexpr std::uint32_t kMaxConnections = 64;

std::size_t buffer_bytes(std::uint32_t limit_bytes) { return round_up(limit_bytes + Seat::kSpareBytes, page_bytes()); }

NetworkOptions validated(NetworkOptions options) {
  if (options.max_connections < 2 || options.max_connections > kMaxConnections) {
    throw ConfigError(
        fmt::format("--max-connections is {}; give 2 to {}, so that a newcomer always finds room beside "
                    "the engine",
                    options.max_connections, kMaxConnections));
  }
  if (options.listen.empty()) throw ConfigError("there is no address to listen on; give --listen HOST:PORT");
  for (const std::string& text : options.listen) {
    for (const SocketAddress& address : HostPort::parse(text).resolve()) {
      if (!address.is_wildcard() || !options.allow.empty()) continue;
      throw ConfigError(
          fmt::format("--listen {} is open to every network and the protocol has no authentication; "
                      "listen on one address or add --allow CIDR",
                      text));
    }
  }
  return options;
}

std::unique_ptr<Uring> make_ring(const NetworkOptions& options) {
  // `automatic` takes sockets, which measure faster than io_uring in a small round and as fast in a large one.
  if (options.tcp_io != TcpIo::uring) return nullptr;
  try {
    return std::make_unique<Uring>(2 * options.max_connections);
  } catch (const std::system_error& error) {
    throw ConfigError(
        fmt::format("{}; io_uring needs Linux 5.19 and a seccomp profile that allows it, so use --tcp-io sockets here",
                    error.what()));
  }
}

[[noreturn]] void throw_cannot_listen(std::string_view address, int error) {
  const char* fix = error == EADDRINUSE      ? "stop what is using the port, or choose another with --listen"
                    : error == EADDRNOTAVAIL ? "give --listen an address of this machine (see `ip address`)"
                                             : "choose another address or port with --listen";
  throw ConfigError(fmt::format("cannot listen on {}: {}; {}", address, errno_text(error), fix));
}

std::vector<Socket> bind_listeners(const NetworkOptions& options) {
  std::vector<Socket> listeners;
  for (const std::string& text : options.listen) {
    const std::size_t first = listeners.size();
    int error = 0;
    for (SocketAddress address : HostPort::parse(text).resolve()) {
      if (listeners.size() > first) address.set_port(SocketAddress::local_of(listeners[first].fd()).port());
      if (auto listener = listen_on(address)) {
        listeners.push_back(std::move(*listener));
        continue;
      }
      // A name may also stand for an address of a family that this machine lacks.
      error = errno;
      if (error != EADDRNOTAVAIL && error != EAFNOSUPPORT) throw_cannot_listen(address.text(), error);
    }
    if (listeners.size() == first) throw_cannot_listen(text, error);
  }
  return listeners;
}

}  // namespace

void check_options(const NetworkOptions& options) {
  std::ignore = AllowList(options.allow);
  bind_listeners(validated(options));
}

std::size_t locked_bytes(MessageLimits limits, std::uint32_t max_connections) {
  return max_connections * (buffer_bytes(limits.request_bytes) + buffer_bytes(limits.reply_bytes));
}

NetworkTransport::NetworkTransport(NetworkOptions options, const Service& service)
    : options_(validated(std::move(options))),
      service_(service),
      allow_(options_.allow),
      ring_(make_ring(options_)),
      handover_(options_.max_connections),
      switchboard_(handover_, ring_.get(), options_.spin) {}

std::size_t NetworkTransport::arena_bytes(MessageLimits limits) const {
  return options_.max_connections * buffer_bytes(limits.request_bytes);
}

void NetworkTransport::open(MessageLimits limits, const Arena& arena) {
  arena_ = arena;
  // Replies stay out of the arena, where a drafter's process could reach them.
  const std::size_t request_bytes = buffer_bytes(limits.request_bytes);
  const std::size_t reply_bytes = buffer_bytes(limits.reply_bytes);
  reply_buffers_ = Mapping::anonymous(options_.max_connections * reply_bytes);
  std::vector<Seat> seats;
  for (std::size_t i = 0; i < options_.max_connections; ++i) {
    seats.push_back({i, arena.bytes.subspan(i * request_bytes, request_bytes),
                     reply_buffers_.bytes().subspan(i * reply_bytes, reply_bytes)});
  }

  if (options_.rdma != RdmaUse::off) rdma_ = make_rdma_service(options_, limits, {arena.bytes, reply_buffers_.bytes()});
  std::vector<Socket> listeners = bind_listeners(options_);
  port_ = SocketAddress::local_of(listeners.front().fd()).port();
  bool pinned_by_rdma = false;
  for (const Socket& listener : listeners) {
    const SocketAddress address = SocketAddress::local_of(listener.fd());
    endpoints_.push_back("tcp://" + address.text());
    endpoints_.push_back("o1tcp://" + address.text());
    pinned_by_rdma |= rdma_ && offer_rdma(address);
  }
  if (!pinned_by_rdma && !(lock_in_memory(arena.bytes) && lock_in_memory(reply_buffers_.bytes()))) {
    log::warn("the buffers may be swapped out: {}", memlock_advice(locked_bytes(limits, options_.max_connections)));
  }
  admission_.emplace(Admission::Setup{service_, limits, allow_, std::move(listeners), std::move(seats), &handover_,
                                      ring_.get(), rdma_.get()});
}

void NetworkTransport::shut_down() {
  admission_.reset();
  switchboard_.shut_down();
  while (handover_.retired.pop()) {
  }
  rdma_.reset();
}

bool NetworkTransport::offer_rdma(const SocketAddress& address) {
  try {
    for (const Scheme scheme : rdma_->offer(address)) {
      endpoints_.push_back(fmt::format("{}://{}", to_string(scheme), address.text()));
    }
    return true;
  } catch (const std::runtime_error& error) {
    const bool asked_for = options_.rdma == RdmaUse::require || !options_.rdma_device.empty() || options_.gid_index;
    if (asked_for) throw ConfigError(fmt::format("cannot serve RDMA on {}: {}", address.text(), error.what()));
    log::info("serving TCP only on {}: {}", address.text(), split_once(error.what(), '\n').first);
    return false;
  }
}

}  // namespace dspark::transport
