#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "drafter/native/rescorer.hpp"
#include "drafter/native/selector.hpp"
#include "drafter/native/weights.hpp"
#include "dspark/drafter.hpp"

namespace dspark::native {

/// The blocks of one pass after the last layer.
struct Blocks {
  /// For each block, the index of its entry in the batch.
  std::span<const std::size_t> entries;
  /// `block_size` rows for each block, not yet normalised.
  Rows hidden;
  /// How many drafts each has from earlier passes.
  std::size_t first_draft = 0;
};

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
  /// The index of a logit, or nothing if they are not finite. Also writes its margin or distribution.
  [[nodiscard]] std::optional<std::int32_t> pick(const Batch& batch, std::size_t entry_index, std::size_t position,
                                                 std::span<const float> logits) const;
  [[nodiscard]] std::int32_t token_of(std::int32_t index) const {
    return weights_.tokens[static_cast<std::size_t>(index)];
  }
  [[nodiscard]] float confidence(const float* hidden, const float* previous_embedded) const;

  checkpoint::Model model_;
  std::size_t num_spec_;
  std::size_t drafts_per_pass_;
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
