#pragma once

#include "transport/client/link_factory.hpp"
#include "transport/medium.hpp"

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
  Dialer(std::string_view endpoint, const LinkShape& shape, std::shared_ptr<const Key> key = nullptr);

  /// Throws std::runtime_error with the cause.
  Dialed dial(Duration timeout, int cancel_fd = -1);

  [[nodiscard]] const LinkShape& shape() const { return shape_; }

 private:
  struct Route {
    SchemeInfo scheme;
    std::shared_ptr<LinkFactory> factory;
  };

  /// The first link that works. What it throws leaves out addresses that have no route, unless none has one.
  [[nodiscard]] std::unique_ptr<Link> dial_each(const Route& route, const std::vector<SocketAddress>& addresses,
                                                Duration timeout, int cancel_fd) const;

  Endpoint endpoint_;
  LinkShape shape_;
  /// In the order in which they are tried.
  std::vector<Route> routes_;
};

}  // namespace dspark::transport
