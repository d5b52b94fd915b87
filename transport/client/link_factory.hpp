#pragma once

#include <memory>

#include "transport/client/link.hpp"
#include "transport/wire/endpoint.hpp"

namespace dspark::transport {

/// This machine cannot even send to the address, so it says nothing about the worker.
class NoRoute : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The client's end of one medium, for one worker. It keeps what outlasts a link, such as registered memory.
class LinkFactory {
 public:
  LinkFactory() = default;
  LinkFactory(const LinkFactory&) = delete;
  LinkFactory& operator=(const LinkFactory&) = delete;
  virtual ~LinkFactory() = default;

  /// `scheme` is one of the medium's, and `worker` one of the endpoint's addresses. Throws std::runtime_error with the
  /// cause.
  virtual std::unique_ptr<Link> dial(Scheme scheme, const SocketAddress& worker, const Deadline& deadline) = 0;
};

}  // namespace dspark::transport
