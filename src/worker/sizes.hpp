// How large a worker's buffers are.
#pragma once

#include "dspark/spec.hpp"
#include "dspark/transport.hpp"

namespace dspark::worker {

struct Sizes {
  /// For each connection.
  MessageLimits limits;
  /// The drafter's, except that `max_rows` is what fits one request.
  Spec offered;
  /// In the arena, after the transport's buffers.
  std::size_t staging_bytes = 0;
  std::size_t backlog_bytes = 0;

  Sizes(const Spec& drafters, std::size_t max_engines);

  [[nodiscard]] std::size_t rows_bytes() const { return staging_bytes + backlog_bytes; }
};

}  // namespace dspark::worker
