#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace dspark::checkpoint {

/// Bounds every size, which keeps their products far from overflow. No context is as long.
inline constexpr std::size_t kMaxSize = 1U << 24;

enum class MarkovKind { none, vanilla, gated, rnn };
enum class Activation { silu, gelu };

/// What the block's rows attend to in one layer.
struct LayerMask {
  /// In positions, or 0 for none.
  std::size_t sliding_window = 0;
  /// A row sees no later row of the block.
  bool causal = false;
};

/// The network that a checkpoint holds, in terms that name no publisher. Both drafters are built from this alone.
struct Model {
  std::size_t hidden = 0;
  std::size_t intermediate = 0;
  std::size_t query_heads = 0;
  std::size_t key_heads = 0;
  std::size_t head_dim = 0;
  std::size_t vocab_size = 0;
  /// The tokens that can be drafted. There is a logit for each.
  std::size_t draft_vocab_size = 0;
  std::size_t block_size = 0;
  /// The block row that gives the first draft: 0 or 1.
  std::size_t first_row = 0;
  std::size_t mask_token = 0;
  std::vector<std::int32_t> taps;
  float norm_epsilon = 0;

  std::vector<LayerMask> layers;
  /// A sliding window ends at each row of the block and counts that row. If false, it ends before the anchor.
  bool window_moves = true;
  bool attention_bias = false;
  float score_scale = 0;
  /// Each head of a value is normalised, with no weight.
  bool value_norm = false;

  float rope_theta = 0;
  /// A factor on each pair's frequency, or empty for none.
  std::vector<float> rope_scales;
  /// A factor on the cosines and sines.
  float rope_amplitude = 1;

  Activation activation = Activation::silu;
  /// The outputs of attention and of the MLP have norms of their own, and a layer's output has a factor.
  bool output_norms = false;
  /// Of the convolutions along the block, around attention and the MLP. A length of 0 means that there are none.
  std::size_t conv_length = 0;
  std::size_t conv_group = 1;

  float embedding_scale = 1;
  float logit_scale = 1;
  /// 0 for none.
  float logit_cap = 0;
  MarkovKind markov = MarkovKind::none;
  std::size_t markov_rank = 0;
  /// The selector chooses among the best few logits. A rank of 0 means that there is none.
  std::size_t selector_rank = 0;
  std::size_t selector_candidates = 0;
  bool confidence_head = false;
  bool confidence_reads_markov = false;

  [[nodiscard]] std::size_t row_width() const { return taps.size() * hidden; }
  [[nodiscard]] std::size_t query_width() const { return query_heads * head_dim; }
  [[nodiscard]] std::size_t key_width() const { return key_heads * head_dim; }
  [[nodiscard]] std::size_t max_drafts() const { return block_size - first_row; }
  /// A row's own additions to the convolution's weights, as [2 sides, conv_length, groups].
  [[nodiscard]] std::size_t conv_width() const { return 2 * conv_length * hidden / conv_group; }
};

}  // namespace dspark::checkpoint
