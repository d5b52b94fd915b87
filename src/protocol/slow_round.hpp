// What both sides mean by a slow round, and how their lines name it.
#pragma once

#include <fmt/format.h>

#include "base/clock.hpp"
#include "protocol/wire.hpp"

namespace dspark::protocol {

/// A flag of a STEP with `kDeadlines`: the client logged the step before this one, so the worker should too.
inline constexpr std::uint16_t kFollowsSlowRound = 0x200;

constexpr bool is_slow(Duration time, Duration deadline) { return time > deadline / 2; }

/// Not by its session, since whoever knows that id can draft from its rows.
inline std::string name_round(const StepHead& head, std::string_view quotable_engine) {
  return fmt::format("round {} of \"{}\" ({} requests, {} rows)", head.step_id, quotable_engine, head.entry_count,
                     head.row_count);
}

inline std::string ms_text(Duration time) {
  return fmt::format("{:.1f} ms", std::chrono::duration<double, std::milli>(time).count());
}

}  // namespace dspark::protocol
