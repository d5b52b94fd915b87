#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "drafter/native/backbone.hpp"
#include "drafter/native/rescorer.hpp"
#include "drafter/native/selector.hpp"
#include "drafter/native/weights.hpp"
#include "dspark/drafter.hpp"

namespace dspark::native {

/// Turns blocks into drafts. The base logits of all positions come from one product. The Markov bias depends on the
/// token before, so it takes one product per position, which all requests share.
class Heads {
 public:
  Heads(const checkpoint::Model& model, const Geometry& geometry, const HeadWeights& weights, Machine& machine);

  /// Writes the batch's results, and fails the entries whose numbers are not finite.
  void draft(const Batch& batch, const Blocks& blocks);

 private:
  void compute_base_logits(const Blocks& blocks, std::size_t positions);
  void add_markov_bias(Rows hidden, Rows logits);
  /// What the Markov head's output matrix is given.
  [[nodiscard]] const RowBuffer& markov_features() const;
  void gate_features(Rows hidden);
  void recur_features(Rows hidden);
  /// Also writes the token's margin or distribution. Gives nothing if the logits are not finite.
  [[nodiscard]] std::optional<std::int32_t> pick(const Batch& batch, std::size_t entry_index, std::size_t position,
                                                 std::span<const float> logits) const;
  [[nodiscard]] float confidence(const float* hidden, const float* previous_embedded) const;

  checkpoint::Model model_;
  std::size_t num_spec_;
  const HeadWeights& weights_;
  Machine& machine_;
  const Kernels& kernels_;
  Rescorer rescorer_;
  Selector selector_;

  // Position by position, a row for each block.
  RowBuffer hidden_;
  RowBuffer logits_;
  // One for each block.
  std::vector<std::int32_t> previous_tokens_;
  RowBuffer previous_embedded_;
  RowBuffer state_;
  RowBuffer mixer_inputs_;
  RowBuffer mixer_outputs_;
  RowBuffer features_;
};

}  // namespace dspark::native
