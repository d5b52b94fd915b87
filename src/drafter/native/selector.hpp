#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "drafter/native/weights.hpp"

namespace dspark::native {

/// DFlash 2's head. The best few logits are the candidates, and each gains a term for how it follows the token before.
class Selector {
 public:
  Selector(const checkpoint::Model& model, std::size_t max_blocks, const HeadWeights& weights, const Kernels& kernels);

  /// Takes one position's hidden states, a row for each block.
  void begin_position(Rows hidden);
  /// Leaves the candidates' scores in `logits`, and puts all others out of reach. Blocks may run side by side.
  void rescore(std::size_t block, std::int32_t previous_token, std::span<float> logits);

 private:
  std::size_t rank_;
  std::size_t count_;
  const HeadWeights& weights_;
  const Kernels& kernels_;
  // For each block.
  std::vector<Candidate> candidates_;
  RowBuffer projected_;
  RowBuffer codes_;
};

}  // namespace dspark::native
