#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "drafter/native/key_cache.hpp"
#include "drafter/native/weights.hpp"
#include "dspark/drafter.hpp"

namespace dspark::native {

/// What a row of a pass stands for.
struct Place {
  std::size_t entry = 0;
  std::int64_t position = 0;
  /// Its keys and values go into the cache. Otherwise only its own block sees them.
  bool is_cached = true;
};

/// The most rows that go through a matrix together.
std::size_t max_pass_rows(const checkpoint::Model& model, const Geometry& geometry);

/// The transformer's layers, for every kind of drafter.
///
/// In a *pass*, the rows of all requests go through each matrix together. The last of them are *block* rows, which come
/// in blocks of `block_size` and go through the whole layer. Those before them give only keys and values.
class Layers {
 public:
  Layers(const checkpoint::Model& model, const Geometry& geometry, const BackboneWeights& weights, KeyCache& cache,
         Machine& machine);

  /// The places must last for the pass.
  void begin_pass(std::span<const Place> places, std::size_t block_rows);
  /// From here on, only so many are block rows.
  void keep_last(std::size_t block_rows) { block_rows_ = block_rows; }
  /// Makes the block rows' inputs to a layer from their residual stream.
  void prepare(std::size_t layer) { begin_branch(weights_.layers[layer].attention); }
  /// From the inputs into the cache and the residual stream.
  void run(const Batch& batch, std::size_t layer);

  /// What queries, keys and values are made from, with room for any pass.
  [[nodiscard]] Rows inputs() const { return inputs_.first(max_rows_); }
  /// It ends where its buffer ends, so the last rows stay in place however many there are.
  [[nodiscard]] Rows residual() const { return residual_.slice(max_residual_rows_ - block_rows_, block_rows_); }

 private:
  void begin_branch(const BranchWeights& weights);
  void end_branch(const BranchWeights& weights, Rows results);
  void convolve(const BranchWeights& weights, std::size_t side, Rows from, Rows to);
  void project_qkv(const Batch& batch, std::size_t layer);
  void attend(const Batch& batch, std::size_t layer);
  void gate_attention();
  void feed_forward(const LayerWeights& weights);

  [[nodiscard]] std::size_t first_block_row() const { return places_.size() - block_rows_; }
  [[nodiscard]] Rows block_inputs() const { return inputs_.slice(first_block_row(), block_rows_); }

  const checkpoint::Model& model_;
  const BackboneWeights& weights_;
  KeyCache& cache_;
  Machine& machine_;
  const Kernels& kernels_;
  std::vector<float> frequencies_;
  /// The weight of a norm that has none.
  std::vector<float> ones_;
  std::size_t max_rows_;
  std::size_t max_residual_rows_;

  std::span<const Place> places_;
  std::size_t block_rows_ = 0;

  // A row for each place.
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
