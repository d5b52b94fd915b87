#pragma once

#include <optional>

#include "base/clock.hpp"

namespace dspark::worker {

/// Tells when a step was sent, by the worker's clock. A request may lie unread in a kernel or a NIC while the drafter
/// works, and no transport tells for how long. So each is compared with the one that came most quickly.
class ClientClock {
 public:
  /// Leaves out the time that the quickest step took to arrive.
  Time sent_at(std::uint32_t sent_us, Time received) {
    // Two machines' clocks drift apart by less than one part in this many.
    constexpr int kDrift = 5000;
    const auto offset_us = static_cast<std::uint32_t>(whole_us(received.time_since_epoch())) - sent_us;
    if (quickest_at_) {
      const std::chrono::microseconds slower{static_cast<std::int32_t>(offset_us - quickest_offset_us_)};
      if (const Duration delay = slower - (received - *quickest_at_) / kDrift; delay > Duration{})
        return received - delay;
    }
    quickest_offset_us_ = offset_us;
    quickest_at_ = received;
    return received;
  }

 private:
  std::uint32_t quickest_offset_us_ = 0;
  std::optional<Time> quickest_at_;
};

}  // namespace dspark::worker
