// A client's end of tcp:// and o1tcp://.
#pragma once

#include "transport/client/link_factory.hpp"

namespace dspark::transport {

std::unique_ptr<LinkFactory> make_tcp_link_factory(const Endpoint& endpoint, const LinkShape& shape);

}  // namespace dspark::transport
