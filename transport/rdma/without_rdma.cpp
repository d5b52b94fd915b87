// Stands in for everything that needs rdma-core when the build leaves it out.
#include "transport/rdma/gid_table.hpp"
#include "transport/rdma/medium.hpp"

namespace dspark::transport {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("this build has no RDMA; rebuild with -DDSPARK_RDMA=ON"); }

class NoAcceptor final : public Acceptor {
  void open(MessageLimits /*limits*/, const std::vector<MutableBytes>& /*buffers*/) override {}
  Offer offer(const SocketAddress& /*address*/) override { refuse(); }
  std::unique_ptr<Connection> accept(const GreetedPeer& /*peer*/) override { refuse(); }
};

class NoLinkFactory final : public LinkFactory {
  std::unique_ptr<Link> dial(Scheme /*scheme*/, const SocketAddress& /*worker*/,
                             const Deadline& /*deadline*/) override {
    refuse();
  }
};

}  // namespace

std::vector<RdmaPort> list_rdma_ports() { refuse(); }

std::unique_ptr<Acceptor> make_verbs_acceptor(const NetworkOptions& /*options*/) {
  return std::make_unique<NoAcceptor>();
}

std::unique_ptr<LinkFactory> make_rdma_link_factory(const Endpoint& /*endpoint*/, const LinkShape& /*shape*/) {
  return std::make_unique<NoLinkFactory>();
}

}  // namespace dspark::transport
