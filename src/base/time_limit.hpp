#pragma once

#include <algorithm>

#include "base/clock.hpp"

namespace dspark {

/// A limit on a wait that leaves out the time for which this process was stopped, as by Ctrl-Z or `docker pause`.
/// Its owner looks at it often, and a long gap between two looks is taken for such a pause.
class TimeLimit {
 public:
  TimeLimit(Duration limit, Time start) : interval_(look_interval(limit)), left_(limit), last_look_(start) {}

  static Duration look_interval(Duration limit) {
    return std::clamp<Duration>(limit / 8, std::chrono::microseconds{100}, std::chrono::milliseconds{100});
  }

  [[nodiscard]] Time next_look() const { return last_look_ + interval_; }

  bool has_passed(Time now) {
    left_ -= std::clamp(now - last_look_, Duration{}, 2 * interval_);
    last_look_ = now;
    return left_ <= Duration{};
  }

 private:
  Duration interval_;
  Duration left_;
  Time last_look_;
};

}  // namespace dspark
