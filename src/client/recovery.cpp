#include "client/recovery.hpp"

#include <algorithm>
#include <utility>

namespace dspark::client {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t kFailuresToOpen = 3;
/// A pause doubles from the first to the last of these while probes fail. Only wasted waiting makes it longer.
constexpr std::uint32_t kLastPauseRounds = 256, kLongestPauseRounds = 4096;
/// What timeouts may cost the engine, on average over its rounds, before the worker counts as too slow.
constexpr Duration kAllowedWastePerRound = 5ms;
/// In missed deadlines, so that a few bad moments do not open it.
constexpr int kWasteToOpen = 4;

}  // namespace

bool Recovery::allows_round() {
  wasted_ = std::max(wasted_ - kAllowedWastePerRound, Duration{});
  if (wasted_ == Duration{}) longest_wasted_ = {};
  if (rounds_to_skip_ == 0) return true;
  --rounds_to_skip_;
  return false;
}

void Recovery::round_answered(Duration waited, bool on_time) {
  failures_in_a_row_ = 0;
  if (on_time) waited_since_miss_.reset();
  if (on_time && next_pause_rounds_ > kFirstPauseRounds) --next_pause_rounds_;
  if (waited_since_miss_) *waited_since_miss_ += waited;
}

void Recovery::round_timed_out(Duration waited, Missed missed) {
  last_failure_was_timeout_ = true;
  longest_wasted_ = std::max(longest_wasted_, waited);
  wasted_ += waited;
  if (missed == Missed::decode) wasted_ += std::exchange(waited_since_miss_, Duration{}).value_or(Duration{});
  if (missed != Missed::large_piece) ++failures_in_a_row_;
  if (failures_in_a_row_ >= kFailuresToOpen || wasted_ > kWasteToOpen * longest_wasted_) open();
}

void Recovery::round_failed() {
  last_failure_was_timeout_ = false;
  if (++failures_in_a_row_ >= kFailuresToOpen) open();
}

void Recovery::open() {
  const std::int64_t rounds = std::exchange(wasted_, {}) / (2 * kAllowedWastePerRound);
  rounds_to_skip_ =
      static_cast<std::uint32_t>(std::clamp<std::int64_t>(rounds, next_pause_rounds_, kLongestPauseRounds));
  next_pause_rounds_ = std::min(2 * next_pause_rounds_, kLastPauseRounds);
  failures_in_a_row_ = kFailuresToOpen;
  opened_ = true;
}

void Recovery::link_made(bool worker_may_have_changed, std::optional<bool> windows_kept) {
  // A slow worker can look unreachable too, so after a timeout only a restart is reason to probe before time.
  if (last_failure_was_timeout_ && windows_kept ? !*windows_kept : worker_may_have_changed) rounds_to_skip_ = 0;
}

}  // namespace dspark::client
