#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "drafter/native/key_cache.hpp"
#include "drafter/native/weights.hpp"
#include "dspark/drafter.hpp"

namespace dspark::native {

/// The blocks of one step after the last layer.
struct Blocks {
  /// For each block, the index of its entry in the batch.
  std::span<const std::size_t> entries;
  /// `block_size` rows for each block, not yet normalised.
  Rows hidden;
};

/// The most rows that go through a matrix together.
std::size_t max_step_rows(const checkpoint::Model& model, const Geometry& geometry);

/// The transformer: it turns new rows into keys and values, and runs a block for each request that wants drafts.
///
/// The rows of all requests go through each matrix together: first the new *context* rows, then the *block* rows. The
/// two kinds meet in the key and value projection, so even that is read only once.
class Backbone {
 public:
  Backbone(const checkpoint::Model& model, const Geometry& geometry, const BackboneWeights& weights,
           KeyFormat key_format, Machine& machine);

  /// Fails the entries whose rows are not finite, and runs no block for them. The result lasts until the next call.
  Blocks run(const Batch& batch, std::int64_t last_position);
  void reset(std::uint32_t slot) const { cache_.reset(slot); }

 private:
  /// What a row of this step stands for.
  struct Place {
    std::size_t entry = 0;
    std::int64_t position = 0;
    /// The bf16 values that it starts from: a row of the request, or of the embedding.
    const std::byte* source = nullptr;
    bool finite = true;
  };

  void begin_context(const Batch& batch);
  void project_rows();
  void take_projected_rows();
  void begin_blocks(const Batch& batch, std::int64_t last_position);
  void compute_rope();
  void begin_branch(const BranchWeights& weights);
  void end_branch(const BranchWeights& weights, Rows results);
  void convolve(const BranchWeights& weights, std::size_t side, Rows from, Rows to);
  void project_qkv(const Batch& batch, std::size_t layer);
  void attend(const Batch& batch, std::size_t layer);
  void feed_forward(const LayerWeights& weights);

  [[nodiscard]] std::size_t block_rows() const { return places_.size() - context_rows_; }
  [[nodiscard]] Rows block_inputs() const { return inputs_.slice(context_rows_, block_rows()); }

  template <typename Body>
  void for_each(std::size_t count, const Body& body) {
    machine_.pool.run(count, [&](std::size_t index, std::size_t /*thread*/) { body(index); });
  }

  checkpoint::Model model_;
  const BackboneWeights& weights_;
  Machine& machine_;
  const Kernels& kernels_;
  std::vector<float> frequencies_;
  /// The weight of a norm that has none.
  std::vector<float> ones_;
  KeyCache cache_;

  std::vector<Place> places_;
  std::size_t context_rows_ = 0;
  std::vector<std::size_t> drafting_;

  // A row for each context row.
  RowBuffer taps_;
  RowBuffer projected_;
  // A row for each context row and then for each block row.
  RowBuffer inputs_;
  RowBuffer cos_sin_;
  RowBuffer keys_values_;
  // A row for each block row.
  RowBuffer residual_;
  RowBuffer queries_;
  RowBuffer attended_;
  RowBuffer gate_up_;
  RowBuffer activated_;
  // The same, but only if the model has convolutions or output norms.
  RowBuffer branch_inputs_;
  RowBuffer branch_outputs_;
  RowBuffer conv_additions_;
  // A row for each thread.
  RowBuffer attention_scratch_;
};

}  // namespace dspark::native
