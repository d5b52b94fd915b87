#include "ops/watchdog.hpp"

#include <fmt/core.h>

namespace dspark::ops {

using namespace std::chrono_literals;

std::string find_drafter_death(const worker::Figures& figures, Duration step_timeout) {
  constexpr std::uint64_t kMaxFailuresInARow = 20;
  // The clock is read first, so that a pause of this thread cannot age a call that has since returned.
  const Time now = Clock::now();
  const Time busy_since{Duration{static_cast<std::int64_t>(figures.drafter_busy_since_ns.get())}};
  if (busy_since != Time{} && now - busy_since > step_timeout) {
    return fmt::format("the drafter has hung for longer than --step-timeout-ms {}", whole_ms(step_timeout));
  }
  if (figures.drafter_unhealthy.get() != 0) return "the drafter says that it is unhealthy";
  if (figures.most_drafter_failures_in_a_row.get() >= kMaxFailuresInARow) {
    return fmt::format("the drafter failed {} steps in a row", kMaxFailuresInARow);
  }
  return {};
}

Watchdog::Watchdog(const worker::Figures& figures, Duration step_timeout,
                   std::function<void(const std::string&)> on_dead)
    : ticker_("dspark-watchdog", 100ms, [&figures, step_timeout, on_dead = std::move(on_dead)]() mutable {
        const std::string reason = find_drafter_death(figures, step_timeout);
        if (!reason.empty() && on_dead) std::exchange(on_dead, nullptr)(reason);
      }) {}

}  // namespace dspark::ops
