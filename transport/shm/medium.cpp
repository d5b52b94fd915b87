#include "transport/shm/medium.hpp"

#include "dspark/error.hpp"
#include "transport/medium.hpp"

namespace dspark::transport {
namespace {

bool is_of_this_machine(SocketAddress address) {
  address.set_port(0);
  const Fd socket(::socket(address.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return ::bind(socket.get(), address.get(), address.size()) == 0;
}

/// An endpoint that chooses an address or a device to send from has asked for the network.
bool may_share_memory(const Endpoint& endpoint) try {
  return !endpoint.bind && endpoint.device.empty() &&
         std::ranges::any_of(endpoint.worker.resolve(), is_of_this_machine);
} catch (const ConfigError&) {
  return false;
}

constexpr std::array<SchemeInfo, 1> kShmSchemes = {
    {{.id = Scheme::shm, .name = "shm", .preference = 40, .may_reach = may_share_memory}}};

}  // namespace

Medium shm_medium() { return {kShmSchemes, make_shm_acceptor, make_shm_link_factory}; }

}  // namespace dspark::transport
