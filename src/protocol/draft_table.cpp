#include "protocol/draft_table.hpp"

#include <algorithm>
#include <cmath>

#include "protocol/sampling.hpp"

namespace dspark::protocol {
namespace {

template <typename T>
void copy_values(std::span<T> from, std::span<T> to) {
  std::copy(from.begin(), from.end(), to.begin());
}

template <typename T>
bool is_zero(std::span<T> values) {
  return std::all_of(values.begin(), values.end(), [](T value) { return value == T{}; });
}

bool in_vocabulary(std::span<const std::int32_t> ids, std::uint32_t vocab_size) {
  return std::all_of(ids.begin(), ids.end(),
                     [=](std::int32_t id) { return static_cast<std::uint32_t>(id) < vocab_size; });
}

std::string_view find_distribution_fault(std::int32_t token, std::span<const std::int32_t> support,
                                         std::span<const float> q) {
  double total = 0;
  bool token_possible = false;
  for (std::size_t i = 0; i < kSupportSize; ++i) {
    if (i > 0 && support[i] <= support[i - 1]) return "the support is not in strictly ascending order";
    const float count = q[i] * kTotalCount;
    if (!(count >= 0) || count != std::floor(count)) return "a q is not a whole count out of 2^24";
    total += count;
    token_possible |= support[i] == token && count > 0;
  }
  if (total != kTotalCount) return "q does not add up to 1";
  return token_possible ? "" : "a token has no probability under its q";
}

}  // namespace

DraftTable::DraftTable(const Geometry& geometry)
    : num_spec_(geometry.num_spec),
      ids_(geometry.max_slots * num_spec_),
      confidences_(ids_.size()),
      margins_(ids_.size()),
      support_(ids_.size() * kSupportSize),
      q_(support_.size()),
      failed_(geometry.max_slots) {}

Results results_of(const Results& all, std::size_t entry) {
  const auto part = [&](auto values) {
    const std::size_t width = values.size() / all.failed.size();
    return values.subspan(entry * width, width);
  };
  return {part(all.ids), part(all.confidences), part(all.margins), part(all.support), part(all.q), part(all.failed)};
}

void clear(const Results& results) {
  clear_unwanted(results, {});
  std::ranges::fill(results.failed, 0);
}

void copy(const Results& from, const Results& to) {
  copy_values(from.ids, to.ids);
  copy_values(from.confidences, to.confidences);
  copy_values(from.margins, to.margins);
  copy_values(from.support, to.support);
  copy_values(from.q, to.q);
  copy_values(from.failed, to.failed);
}

bool unwanted_is_clear(const Results& entry, Wanted wanted, std::uint32_t vocab_size) {
  return is_zero(entry.ids.subspan(wanted.positions)) && is_zero(entry.confidences.subspan(wanted.positions)) &&
         (!wanted.margins || is_zero(entry.margins.subspan(wanted.positions))) &&
         (wanted.sample || (is_zero(entry.q) && in_vocabulary(entry.support, vocab_size)));
}

std::string_view find_sampling_fault(Results entry, std::uint32_t positions, std::uint32_t vocab_size) {
  if (!in_vocabulary(entry.support, vocab_size)) return "a support id is outside the vocabulary";
  for (std::size_t j = 0; j < positions; ++j) {
    const std::size_t at = j * kSupportSize;
    const auto fault = find_distribution_fault(entry.ids[j], entry.support.subspan(at), entry.q.subspan(at));
    if (!fault.empty()) return fault;
  }
  return {};
}

}  // namespace dspark::protocol
