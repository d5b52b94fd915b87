#pragma once

#include "transport/endpoint.hpp"
#include "transport/link.hpp"
#include "transport/rdma/rdma_dialer.hpp"

namespace dspark::transport {

struct Dialed {
  std::unique_ptr<Link> link;
  /// The endpoint in use, and why better ones were passed over.
  std::string description;
};

/// Makes links to one worker. It must outlive them.
class Dialer {
 public:
  /// Throws ConfigError for a bad endpoint.
  Dialer(std::string_view endpoint, const LinkShape& shape);

  /// Throws std::runtime_error with the cause.
  Dialed dial(Duration timeout, int cancel_fd = -1);

  [[nodiscard]] const LinkShape& shape() const { return shape_; }

 private:
  std::unique_ptr<Link> dial_scheme(Scheme scheme, const Deadline& deadline);

  Endpoint endpoint_;
  LinkShape shape_;
  std::unique_ptr<RdmaDialer> rdma_;
};

}  // namespace dspark::transport
