#pragma once

#include <string>

#include "base/ticker.hpp"
#include "worker/figures.hpp"

namespace dspark::ops {

/// Why the drafter counts as dead; empty if it does not. Reads figures only, so a stuck data thread cannot hold it up.
std::string find_drafter_death(const worker::Figures& figures, Duration step_timeout);

class Watchdog {
 public:
  Watchdog(const worker::Figures& figures, Duration step_timeout, std::function<void(const std::string&)> on_dead);

 private:
  Ticker ticker_;
};

}  // namespace dspark::ops
