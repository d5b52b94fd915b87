// The parts of the RDMA medium that need rdma-core's headers. without_rdma.cpp stands in for them where those are
// missing.
#pragma once

#include "dspark/network.hpp"
#include "transport/client/link_factory.hpp"
#include "transport/server/acceptor.hpp"

namespace dspark::transport {

inline bool requires_rdma(const NetworkOptions& options) {
  return options.rdma == RdmaUse::require || !options.rdma_device.empty() || options.gid_index;
}

/// Its `offer` throws std::runtime_error with the reason if no scheme works on the address.
std::unique_ptr<Acceptor> make_verbs_acceptor(const NetworkOptions& options);

std::unique_ptr<LinkFactory> make_rdma_link_factory(const Endpoint& endpoint, const LinkShape& shape);

}  // namespace dspark::transport
