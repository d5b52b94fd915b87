#pragma once

#include "protocol/projection.hpp"
#include "protocol/step.hpp"

namespace dspark::worker {

/// The projection of one incarnation of the drafter, as clients fetch it.
class ServedProjection {
 public:
  /// Reads all of it once. Throws ConfigError if it does not fit the geometry.
  explicit ServedProjection(const Drafter& drafter) : projection_(drafter.row_projection()) {
    const Spec spec = drafter.spec();
    is_offered_ = protocol::can_offer(projection_, spec.geometry);
    if (is_offered_) head_ = {spec.identity, protocol::checksum_of(projection_)};
    max_bytes_ = protocol::reply_limit_bytes(spec.geometry) - sizeof(protocol::Header) - sizeof head_;
  }

  [[nodiscard]] bool is_offered() const { return is_offered_; }

  /// Writes the body of the reply, and gives its length.
  [[nodiscard]] std::size_t write_reply(const protocol::ProjectionRequest& request, MutableBytes body) const {
    store(body, 0, head_);
    const MutableBytes room = body.subspan(sizeof head_, std::min(request.max_bytes, max_bytes_));
    return sizeof head_ + protocol::pack_projection(projection_, request.offset, room);
  }

 private:
  Projection projection_;
  bool is_offered_ = false;
  protocol::ProjectionHead head_;
  std::uint64_t max_bytes_ = 0;
};

}  // namespace dspark::worker
