#pragma once

#include "protocol/slow_round.hpp"

namespace dspark::client {

/// A round that was slow or lost, on its way to the log. Making one allocates nothing.
struct SlowRound {
  protocol::StepHead step;
  Duration deadline{};
  Duration total{};
  /// The part of that before the request left this process.
  Duration host{};
  /// Without a reply, `failure` says why. It is a literal.
  std::optional<protocol::StepReplyHead> reply;
  std::string_view failure;

  [[nodiscard]] std::string line(std::string_view engine) const;
};

}  // namespace dspark::client
