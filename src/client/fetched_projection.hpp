#pragma once

#include <memory>
#include <vector>

#include "protocol/projection.hpp"
#include "transport/client/link.hpp"

namespace dspark::client {

struct FetchedProjection {
  protocol::ProjectionHead head;
  std::vector<std::byte> packed;
  /// Of `packed`.
  Projection view;
};

/// The worker's projection, which is `known` itself if that has not changed. Each of its many calls has `timeout`.
/// Throws std::runtime_error if it does not arrive whole.
std::shared_ptr<const FetchedProjection> fetch_projection(transport::Link& link, const Geometry& geometry,
                                                          std::shared_ptr<const FetchedProjection> known,
                                                          Duration timeout, int cancel_fd);

}  // namespace dspark::client
