#include "engine/proposals.hpp"

#include <algorithm>
#include <utility>

namespace dspark::engine {

Proposals::Proposals(const EngineOptions& options)
    : max_drafts_(options.max_drafts),
      vocab_size_(static_cast<std::int32_t>(options.vocab_size)),
      requests_(options.max_requests),
      ids_(options.max_requests * max_drafts_),
      support_(ids_.size() * kSupportSize),
      q_(support_.size()) {}

std::uint32_t Proposals::keep(std::uint32_t request, const Drafts& drafts) {
  const std::size_t first = request * max_drafts_;
  const bool were_drawn = !drafts.support.empty();
  std::uint32_t count = 0;
  for (; count < std::min(drafts.ids.size(), max_drafts_) && drafts.ids[count] < vocab_size_; ++count) {
    ids_[first + count] = drafts.ids[count];
    if (!were_drawn) continue;
    keep_distribution(first + count, drafts.support.subspan(count * kSupportSize, kSupportSize),
                      drafts.q.subspan(count * kSupportSize, kSupportSize));
  }
  requests_[request].offered = 0;
  requests_[request].were_drawn = were_drawn;
  return count;
}

/// A drafter whose vocabulary is padded further can give weight to tokens that the target lacks. The rest, once
/// normalised, is the distribution of a draft that is known to be one of the target's.
void Proposals::keep_distribution(std::size_t draft, std::span<const std::int32_t> support, std::span<const float> q) {
  const auto known_q = [&](std::size_t i) { return support[i] < vocab_size_ ? q[i] : -1; };
  std::size_t likeliest = 0;
  for (std::size_t i = 1; i < kSupportSize; ++i) likeliest = known_q(i) > known_q(likeliest) ? i : likeliest;
  for (std::size_t i = 0; i < kSupportSize; ++i) {
    const std::size_t from = support[i] < vocab_size_ ? i : likeliest;
    support_[draft * kSupportSize + i] = support[from];
    q_[draft * kSupportSize + i] = q[from];
  }
}

void Proposals::use_up(std::uint32_t request) {
  Counts& counts = requests_[request];
  counts.used = std::exchange(counts.offered, 0);
}

Proposal Proposals::offered(std::uint32_t request) const {
  const Counts& counts = requests_[request];
  const std::size_t first = request * max_drafts_;
  const std::size_t values = counts.were_drawn ? counts.offered * kSupportSize : 0;
  return {std::span(ids_).subspan(first, counts.offered), std::span(support_).subspan(first * kSupportSize, values),
          std::span(q_).subspan(first * kSupportSize, values)};
}

}  // namespace dspark::engine
