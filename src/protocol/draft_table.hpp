// The values of a step's drafts, and the rules that they must keep.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "dspark/drafter.hpp"

namespace dspark::protocol {

/// Room for the drafts of every slot, allocated once.
class DraftTable {
 public:
  explicit DraftTable(const Geometry& geometry);

  /// The arrays of `count` entries from `first` on. Greedy sessions leave out the distributions.
  [[nodiscard]] Results view(std::size_t first, std::size_t count, bool sampled) {
    const std::size_t start = first * num_spec_;
    const std::size_t positions = count * num_spec_;
    const std::size_t per_position = sampled ? kSupportSize : 0;
    return {{ids_.data() + start, positions},
            {confidences_.data() + start, positions},
            {margins_.data() + start, positions},
            {support_.data() + start * per_position, positions * per_position},
            {q_.data() + start * per_position, positions * per_position},
            {failed_.data() + first, count}};
  }

 private:
  std::size_t num_spec_;
  std::vector<std::int32_t> ids_;
  std::vector<float> confidences_;
  std::vector<float> margins_;
  std::vector<std::int32_t> support_;
  std::vector<float> q_;
  std::vector<std::uint8_t> failed_;
};

/// One entry's part of them.
Results results_of(const Results& all, std::size_t entry);
void clear(const Results& results);
void copy(const Results& from, const Results& to);

/// What was asked of one entry.
struct Wanted {
  std::uint32_t positions = 0;
  bool margins = false;
  bool sample = false;
};

/// Zeroes what a drafter wrote for one entry without being asked.
inline void clear_unwanted(const Results& entry, Wanted wanted) {
  if (wanted.positions < entry.ids.size()) {
    std::ranges::fill(entry.ids.subspan(wanted.positions), 0);
    std::ranges::fill(entry.confidences.subspan(wanted.positions), 0.0F);
    std::ranges::fill(entry.margins.subspan(wanted.positions), 0.0F);
  }
  if (wanted.sample || entry.q.empty()) return;
  std::ranges::fill(entry.support, 0);
  std::ranges::fill(entry.q, 0.0F);
}

/// Whether all that `clear_unwanted` would clear is zero, but for support ids, which need only be in the vocabulary.
bool unwanted_is_clear(const Results& entry, Wanted wanted, std::uint32_t vocab_size);

/// The part of `find_fault` that concerns distributions.
std::string_view find_sampling_fault(Results entry, std::uint32_t positions, std::uint32_t vocab_size);

/// The rule that one entry's wanted values break; empty if they keep all.
inline std::string_view find_fault(const Results& entry, Wanted wanted, std::uint32_t vocab_size) {
  for (std::size_t j = 0; j < wanted.positions; ++j) {
    if (static_cast<std::uint32_t>(entry.ids[j]) >= vocab_size) return "an id is outside the vocabulary";
    if (!(entry.confidences[j] >= 0 && entry.confidences[j] <= 1)) return "a confidence is outside [0, 1]";
  }
  for (const float margin : entry.margins.first(wanted.margins ? wanted.positions : 0)) {
    if (margin < 0 || !std::isfinite(margin)) return "a margin is negative or not finite";
  }
  return wanted.sample ? find_sampling_fault(entry, wanted.positions, vocab_size) : std::string_view{};
}

}  // namespace dspark::protocol
