#pragma once

#include <algorithm>
#include <array>

#include "base/clock.hpp"

namespace dspark::engine {

/// Fits the deadline to the worker at hand, which may take a millisecond or a second for a round. It is generous,
/// because a miss costs drafts, while slack costs only when a worker hangs.
class FittedDeadline {
 public:
  explicit FittedDeadline(Duration longest) : longest_(longest) {}

  [[nodiscard]] Duration longest() const { return longest_; }
  [[nodiscard]] Duration get() const {
    return rounds_ == 0 ? longest_ : std::min(longest_, kSlack + kHeadroom * *std::ranges::max_element(recent_));
  }

  void met(Duration round_time) { recent_[rounds_++ % recent_.size()] = round_time; }
  /// After a round without drafts: the worker has slowed down, or the next one may be another machine.
  void forget() { *this = FittedDeadline(longest_); }

 private:
  static constexpr Duration kSlack = std::chrono::milliseconds{50};
  static constexpr int kHeadroom = 4;

  Duration longest_;
  std::array<Duration, 32> recent_{};
  std::size_t rounds_ = 0;
};

}  // namespace dspark::engine
