#include "transport/server/network_transport.hpp"

#include "base/allowance.hpp"
#include "base/setting_error.hpp"
#include "base/text.hpp"
#include "transport/medium.hpp"
#include "transport/wire/priority.hpp"

namespace dspark::transport {
namespace {

constexpr std::size_t kMaxListenAddresses = 256;

std::size_t buffer_bytes(std::uint32_t limit_bytes) { return round_up(limit_bytes + Seat::kSpareBytes, page_bytes()); }

NetworkOptions validated(NetworkOptions options) {
  const std::uint32_t connections = connection_limit(options);
  if (connections < 2 || connections > kMaxConnections) {
    throw SettingError(
        {"max_connections"},
        fmt::format("max_connections is {}; give 2 to {}, so that a newcomer always finds room beside the engine",
                    connections, kMaxConnections));
  }
  if (options.service_level > kMaxServiceLevel) {
    throw SettingError({"service_level"},
                       fmt::format("service_level is {}; give 0 to {}", options.service_level, kMaxServiceLevel));
  }
  if (options.listen.empty() || options.listen.size() > kMaxListenAddresses) {
    throw SettingError({"listen"}, fmt::format("there are {} addresses to listen on; give 1 to {}",
                                               options.listen.size(), kMaxListenAddresses));
  }
  for (const std::string& text : options.listen) {
    if (HostPort::parse(text).is_loopback() || !options.allow.empty() || !options.key_file.empty()) continue;
    throw SettingError({"key_file", "allow"},
                       fmt::format("anyone who can reach {} could use this worker; give it a key, made with "
                                   "`openssl rand -hex 32`, or name the networks to allow",
                                   text));
  }
  return options;
}

Acceptors make_acceptors(const NetworkOptions& options) {
  Acceptors acceptors;
  for (const Medium& medium : media()) acceptors.push_back(medium.make_acceptor(options));
  return acceptors;
}

[[noreturn]] void throw_cannot_listen(std::string_view address, int error) {
  const char* fix = error == EADDRINUSE      ? "stop what is using the port, or choose another"
                    : error == EADDRNOTAVAIL ? "give an address of this machine (see `ip address`)"
                                             : "choose another address or port";
  throw SettingError({"listen"}, fmt::format("cannot listen on {}: {}; {}", address, errno_text(error), fix));
}

std::vector<Socket> bind_listeners(const NetworkOptions& options) {
  std::vector<Socket> listeners;
  for (const std::string& text : options.listen) {
    const std::size_t first = listeners.size();
    int error = 0;
    for (SocketAddress address : HostPort::parse(text).resolve()) {
      if (listeners.size() > first) address.set_port(SocketAddress::local_of(listeners[first].fd()).port());
      if (auto listener = bind_to(address)) {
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

void listen_on_all(const std::vector<Socket>& listeners) {
  for (const Socket& listener : listeners) {
    const std::string address = SocketAddress::local_of(listener.fd()).text();
    if (!start_listening(listener)) throw_cannot_listen(address, errno);
  }
}

}  // namespace

void check_options(const NetworkOptions& options) {
  std::ignore = AllowList(options.allow);
  std::ignore = Key::load(options.key_file);
  const std::vector<Socket> listeners = bind_listeners(validated(options));
  listen_on_all(listeners);
  for (const auto& acceptor : make_acceptors(options)) {
    for (const Socket& listener : listeners) acceptor->check_address(SocketAddress::local_of(listener.fd()));
  }
}

std::size_t locked_bytes(MessageLimits limits, std::size_t max_connections) {
  return max_connections * (buffer_bytes(limits.request_bytes) + buffer_bytes(limits.reply_bytes));
}

NetworkTransport::NetworkTransport(NetworkOptions options, const Service& service)
    : options_(validated(std::move(options))),
      service_(service),
      allow_(options_.allow),
      key_(Key::load(options_.key_file)),
      acceptors_(make_acceptors(options_)),
      handover_(connection_limit(options_)),
      poller_(handover_, acceptors_, affordable_spin(options_.spin, 1)) {}

std::size_t NetworkTransport::arena_bytes(MessageLimits limits) const {
  return handover_.seats * buffer_bytes(limits.request_bytes);
}

void NetworkTransport::open(MessageLimits limits, const Arena& arena) {
  arena_ = arena;
  // Replies stay out of the arena, where a drafter's process could reach them.
  const std::size_t request_bytes = buffer_bytes(limits.request_bytes);
  const std::size_t reply_bytes = buffer_bytes(limits.reply_bytes);
  reply_buffers_ = Mapping::anonymous(handover_.seats * reply_bytes);
  std::vector<Seat> seats;
  for (std::size_t i = 0; i < handover_.seats; ++i) {
    seats.push_back({i, arena.bytes.subspan(i * request_bytes, request_bytes),
                     reply_buffers_.bytes().subspan(i * reply_bytes, reply_bytes)});
  }

  for (const auto& acceptor : acceptors_) acceptor->open(limits, {arena.bytes, reply_buffers_.bytes()});
  std::vector<Socket> listeners = bind_listeners(options_);
  port_ = SocketAddress::local_of(listeners.front().fd()).port();
  bool locked = false;
  for (const Socket& listener : listeners) {
    const SocketAddress address = SocketAddress::local_of(listener.fd());
    for (const auto& acceptor : acceptors_) {
      const Acceptor::Offer offer = acceptor->offer(address);
      locked |= offer.locked_buffers;
      for (const Scheme scheme : offer.schemes) {
        endpoints_.push_back(fmt::format("{}://{}", to_string(scheme), address.text()));
      }
    }
  }
  if (!locked && !(lock_in_memory(arena.bytes) && lock_in_memory(reply_buffers_.bytes()))) {
    log::warn("the buffers may be swapped out: {}", memlock_advice(arena.bytes.size() + reply_buffers_.bytes().size()));
  }
  // Last, or a client that came while RDMA's memory was being registered would settle for TCP.
  listen_on_all(listeners);
  admission_.emplace(Admission::Setup{service_, limits, allow_, key_, std::move(listeners), std::move(seats),
                                      &handover_, &acceptors_});
}

void NetworkTransport::shut_down() {
  admission_.reset();
  poller_.shut_down();
  while (handover_.retired.pop()) {
  }
  acceptors_.clear();
}

}  // namespace dspark::transport
