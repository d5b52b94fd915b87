#pragma once

#include "dspark/drafter.hpp"

namespace dspark::worker {

/// What the drafter is told of a session.
struct SessionSettings {
  std::uint32_t max_model_len = 0;
  Mode mode = Mode::greedy;

  bool operator==(const SessionSettings&) const = default;
};

}  // namespace dspark::worker
