#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace dspark {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

/// `Clock::now`, or a simulator's.
using TimeSource = std::function<Time()>;

inline constexpr Time kNever = Time::max();

constexpr std::int64_t whole_us(Duration span) { return span / std::chrono::microseconds{1}; }
constexpr std::int64_t whole_ms(Duration span) { return span / std::chrono::milliseconds{1}; }

}  // namespace dspark
