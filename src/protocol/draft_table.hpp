// The values of a step's drafts, and the rules that they must keep.
#pragma once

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

void clear(const Results& results);
void copy(const Results& from, const Results& to);

/// What was asked of one entry.
struct Wanted {
  std::uint32_t positions = 0;
  bool margins = false;
  bool sample = false;
};

/// Zeroes what a drafter wrote for one entry without being asked.
void clear_unwanted(const Results& entry, Wanted wanted);
/// Whether all that `clear_unwanted` would clear is zero, but for support ids, which need only be in the vocabulary.
bool unwanted_is_clear(const Results& entry, Wanted wanted, std::uint32_t vocab_size);

/// The rule that one entry's wanted values break; empty if they keep all.
std::string_view find_fault(const Results& entry, Wanted wanted, std::uint32_t vocab_size);

}  // namespace dspark::protocol
