// The two ends of shm://.
#pragma once

#include "dspark/network.hpp"
#include "transport/client/link_factory.hpp"
#include "transport/server/acceptor.hpp"

namespace dspark::transport {

std::unique_ptr<Acceptor> make_shm_acceptor(const NetworkOptions& options);
std::unique_ptr<LinkFactory> make_shm_link_factory(const Endpoint& endpoint, const LinkShape& shape);

}  // namespace dspark::transport
