// Stands in for everything that needs rdma-core when the build leaves it out.
#include "transport/rdma/gid_table.hpp"
#include "transport/rdma/rdma_dialer.hpp"
#include "transport/rdma/rdma_service.hpp"

namespace dspark::transport {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("this build has no RDMA; rebuild with -DDSPARK_RDMA=ON"); }

class NoService final : public RdmaService {
  std::vector<Scheme> offer(const SocketAddress& /*address*/) override { refuse(); }
  std::unique_ptr<Connection> accept_ofl(Socket& /*socket*/, const std::string& /*peer*/,
                                         const ofl::Hello& /*hello*/) override {
    refuse();
  }
};

class NoDialer final : public RdmaDialer {
  std::unique_ptr<Link> dial(Scheme /*scheme*/, const Deadline& /*deadline*/) override { refuse(); }
};

}  // namespace

std::vector<RdmaPort> list_rdma_ports() { refuse(); }

std::unique_ptr<RdmaService> make_rdma_service(const NetworkOptions& /*options*/, MessageLimits /*limits*/,
                                               std::vector<MutableBytes> /*buffers*/) {
  return std::make_unique<NoService>();
}

std::unique_ptr<RdmaDialer> make_rdma_dialer(const Endpoint& /*endpoint*/, const LinkShape& /*shape*/) {
  return std::make_unique<NoDialer>();
}

}  // namespace dspark::transport
