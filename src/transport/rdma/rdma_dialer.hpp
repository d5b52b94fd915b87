// What the rest of a client sees of RDMA.
#pragma once

#include <memory>

#include "transport/endpoint.hpp"
#include "transport/link.hpp"

namespace dspark::transport {

/// Keeps the piece memory registered from one link to the next.
class RdmaDialer {
 public:
  RdmaDialer() = default;
  RdmaDialer(const RdmaDialer&) = delete;
  RdmaDialer& operator=(const RdmaDialer&) = delete;
  virtual ~RdmaDialer() = default;

  /// `scheme` is o1rdma or rdma. Throws std::runtime_error with the cause.
  virtual std::unique_ptr<Link> dial(Scheme scheme, const Deadline& deadline) = 0;
};

std::unique_ptr<RdmaDialer> make_rdma_dialer(const Endpoint& endpoint, const LinkShape& shape);

}  // namespace dspark::transport
