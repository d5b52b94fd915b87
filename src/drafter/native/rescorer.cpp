#include "drafter/native/rescorer.hpp"

#include <algorithm>

#include "dspark/spec.hpp"

namespace dspark::native {
namespace {

/// Half as many again as the sampler or the selector keeps, so that a rough ranking loses next to none of theirs.
std::size_t candidate_count(const checkpoint::Model& model) {
  return std::min(model.draft_vocab_size, std::max<std::size_t>(kSupportSize, model.selector_candidates) * 3 / 2);
}

}  // namespace

Rescorer::Rescorer(const checkpoint::Model& model, std::size_t max_blocks, const HeadWeights& weights,
                   const Kernels& kernels)
    : model_(model),
      count_(weights.vocabulary_rows.rows() == 0 ? 0 : candidate_count(model)),
      weights_(weights),
      kernels_(kernels),
      candidates_(max_blocks * count_),
      rows_(count_ == 0 ? 0 : max_blocks, std::max(model.hidden, model.markov_rank)) {}

void Rescorer::rescore(std::size_t block, const float* hidden, const float* markov_features, std::span<float> logits) {
  const std::span<Candidate> best = std::span(candidates_).subspan(block * count_, count_);
  // Left as they are, logits that are not finite fail the request.
  if (best.empty() || !kernels_.shortlist(logits, best)) return;
  std::ranges::fill(logits, kOutOfReach);
  const auto product = [&](const Tensor& rows, std::size_t index, const float* input) {
    kernels_.widen(rows.row(index), rows.columns(), rows_[block]);
    return kernels_.dot(rows_[block], input, rows.columns());
  };
  for (const Candidate& candidate : best) {
    float& logit = logits[candidate.index];
    logit = model_.logit_scale * product(weights_.vocabulary_rows, candidate.index, hidden);
    if (model_.logit_cap > 0) kernels_.soft_cap({&logit, 1}, model_.logit_cap);
    if (model_.markov != checkpoint::MarkovKind::none) {
      logit += product(weights_.markov_output_rows, candidate.index, markov_features);
    }
  }
}

}  // namespace dspark::native
