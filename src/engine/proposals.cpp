#include "engine/proposals.hpp"

#include <algorithm>
#include <utility>

namespace dspark::engine {

Proposals::Proposals(const EngineOptions& options, Acceptance& acceptance)
    : acceptance_(&acceptance),
      max_drafts_(options.max_drafts),
      vocab_size_(static_cast<std::int32_t>(options.vocab_size)),
      requests_(options.max_requests),
      ids_(options.max_requests * max_drafts_),
      confidences_(ids_.size()),
      chances_(ids_.size()),
      support_(ids_.size() * kSupportSize),
      q_(support_.size()) {}

void Proposals::expect(const Pass& pass) {
  requests_[pass.request] = {.is_expected = true, .anchor_pos = pass.kept.end};
}

/// A drawn draft's confidence can depend on the draw. To verify it or not by that would bend the target's distribution.
Acceptance::Confidence Proposals::confidence(std::uint32_t request, std::uint32_t place) const {
  return requests_[request].were_drawn ? std::nullopt : std::optional(confidences_[request * max_drafts_ + place]);
}

std::span<const float> Proposals::keep(std::uint32_t request, const Drafts& drafts) {
  Request& state = requests_[request];
  const std::size_t first = request * max_drafts_;
  state.is_expected = false;
  state.were_drawn = !drafts.support.empty();
  for (std::uint32_t i = 0; i < std::min(drafts.ids.size(), max_drafts_) && drafts.ids[i] < vocab_size_; ++i) {
    ++state.kept;
    ids_[first + i] = drafts.ids[i];
    confidences_[first + i] = drafts.confidences[i];
    chances_[first + i] = acceptance_->chance(i, confidence(request, i));
    if (!state.were_drawn) continue;
    keep_distribution(first + i, drafts.support.subspan(i * kSupportSize, kSupportSize),
                      drafts.q.subspan(i * kSupportSize, kSupportSize));
  }
  if (state.sequel) judge_by_token(request, 0, *state.sequel);
  return std::span(chances_).subspan(first, state.kept);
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

void Proposals::offer(std::uint32_t request, std::uint32_t count, std::uint32_t width) {
  Request& state = requests_[request];
  if (state.has_run) return;
  state.offered = count;
  state.width = width;
}

Proposal Proposals::offered(std::uint32_t request) const {
  const Request& state = requests_[request];
  const std::size_t first = request * max_drafts_;
  const std::size_t values = state.were_drawn ? state.offered * kSupportSize : 0;
  return {std::span(ids_).subspan(first, state.offered), std::span(chances_).subspan(first, state.offered),
          std::span(support_).subspan(first * kSupportSize, values),
          std::span(q_).subspan(first * kSupportSize, values), state.width};
}

void Proposals::use_up(std::uint32_t request) {
  Request& state = requests_[request];
  state.has_run = true;
  state.used = std::exchange(state.offered, 0);
  state.width = 0;
}

void Proposals::judge_by_token(std::uint32_t request, std::uint32_t place, std::int32_t token) {
  if (place >= requests_[request].kept) return;
  acceptance_->judge(place, confidence(request, place), ids_[request * max_drafts_ + place] == token);
}

std::uint32_t Proposals::judge(const Pass& pass) {
  Request& state = requests_[pass.request];
  const std::uint32_t verified = std::min(state.used, pass.token_count - 1);
  if (!pass.anchor || pass.kept.begin != state.anchor_pos) return verified;
  const std::uint32_t stood = pass.kept.size() - 1;
  if (state.is_expected && stood == 0) state.sequel = pass.anchor;
  for (std::uint32_t place = 0; place < std::min(stood + 1, verified); ++place) {
    acceptance_->judge(place, confidence(pass.request, place), place < stood);
  }
  // The target's own token shows whether one more draft would have stood. A drawn one would stand more often than it
  // equals that token, so this is used for it only if there is nothing better.
  if (stood == verified && (!state.were_drawn || verified == 0)) judge_by_token(pass.request, stood, *pass.anchor);
  return verified;
}

}  // namespace dspark::engine
