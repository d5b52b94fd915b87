#include "drafter/native/selector.hpp"

#include <algorithm>

namespace dspark::native {

Selector::Selector(const checkpoint::Model& model, std::size_t max_blocks, const HeadWeights& weights,
                   const Kernels& kernels)
    : rank_(model.selector_rank),
      count_(model.selector_candidates),
      weights_(weights),
      kernels_(kernels),
      candidates_(max_blocks * count_),
      projected_(max_blocks, rank_),
      codes_(max_blocks, rank_) {}

void Selector::begin_position(Rows hidden) {
  weights_.selector.projection.multiply(hidden, projected_.first(hidden.count));
}

void Selector::rescore(std::size_t block, std::int32_t previous_token, std::span<float> logits) {
  const std::span<Candidate> best = std::span(candidates_).subspan(block * count_, count_);
  // Left as they are, logits that are not finite fail the request.
  if (!kernels_.shortlist(logits, best)) return;

  float* query = projected_[block];
  float* code = codes_[block];
  kernels_.widen(weights_.selector.predecessors.row(static_cast<std::size_t>(previous_token)), rank_, code);
  std::transform(query, query + rank_, code, query, std::multiplies());
  std::ranges::fill(logits, kOutOfReach);
  for (const auto [score, index] : best) {
    kernels_.widen(weights_.selector.successors.row(static_cast<std::size_t>(weights_.tokens[index])), rank_, code);
    logits[index] = score + kernels_.dot(query, code, rank_);
  }
}

}  // namespace dspark::native
