#pragma once

#include <span>
#include <vector>

#include "drafter/native/weights.hpp"

namespace dspark::native {

/// With int4 weights, the output and Markov heads only pick candidates. This scores those with the checkpoint's own
/// rows.
class Rescorer {
 public:
  /// Has nothing to do unless the weights keep those rows.
  Rescorer(const checkpoint::Model& model, std::size_t max_blocks, const HeadWeights& weights, const Kernels& kernels);

  /// Leaves the candidates' exact logits, and puts all others out of reach. Blocks may run side by side.
  void rescore(std::size_t block, const float* hidden, const float* markov_features, std::span<float> logits);

 private:
  checkpoint::Model model_;
  std::size_t count_;
  const HeadWeights& weights_;
  const Kernels& kernels_;
  // For each block.
  std::vector<Candidate> candidates_;
  RowBuffer rows_;
};

}  // namespace dspark::native
