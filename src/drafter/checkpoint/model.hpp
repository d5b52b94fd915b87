#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace dspark::checkpoint {

/// Bounds every size, which keeps their products far from overflow. No context is as long.
inline constexpr std::size_t kMaxSize = 1U << 24;

enum class Family {
  /// DSpark and DFlash, which run a block of rows once for all drafts.
  block,
  /// These two are autoregressive: a step takes a state g and the token that follows it, and gives one draft and the
  /// next g. Row p goes with token p + 1, at position p.
  ///
  /// A row's g is `fc` of the row. Layer 0 reads [input_layernorm(embedding); hidden_norm(g)], and adds to g.
  eagle3,
  /// A row is its own g. The one layer runs on eh_proj [enorm(embedding); hnorm(g)].
  mtp,
  /// A block drafter whose rows are several residual streams.
  multi_stream
};
/// Before `fc`: `input_norm` over the whole row, or `fc_norm.i` over tap i.
enum class RowNorm { none, whole, each_tap };
/// How a router's logits become the experts' scores.
enum class Scoring { softmax, sigmoid, root_of_softplus };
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
  /// Attention with low-rank projections, and one key a position that is its value too. The last `rotary_dim` entries
  /// of a head are rotated, as pairs of neighbours. A query rank of 0 means plain grouped attention.
  struct Latent {
    std::size_t query_rank = 0;
    /// Of MLA, which gives each head its own key and value from the stored one. Else 0.
    std::size_t key_rank = 0;
    std::size_t value_dim = 0;
    /// Of the others, whose output is projected in groups of heads.
    std::size_t output_rank = 0;
    std::size_t output_groups = 0;
  };

  /// A count of 0 means one plain MLP.
  struct Experts {
    std::size_t count = 0;
    std::size_t active = 0;
    std::size_t width = 0;
    std::size_t shared_width = 0;
    /// With softmax the shared expert has a gate. With the others the choice has a bias.
    Scoring scoring = Scoring::softmax;
    std::size_t groups = 1;
    std::size_t kept_groups = 1;
    float scale = 1;
    /// On the inputs of the activation, or 0 for none.
    float limit = 0;
  };

  struct Streams {
    std::size_t count = 0;
    std::size_t sinkhorn_rounds = 0;
    float epsilon = 0;
    /// A sublayer's input is mixed with the weights that the one before it made.
    bool mixes_late = false;
  };

  Family family = Family::block;
  std::size_t hidden = 0;
  std::size_t intermediate = 0;
  std::size_t query_heads = 0;
  std::size_t key_heads = 0;
  std::size_t head_dim = 0;
  std::size_t vocab_size = 0;
  /// The tokens that can be drafted. There is a logit for each.
  std::size_t draft_vocab_size = 0;
  /// 1 for an autoregressive drafter.
  std::size_t block_size = 1;
  /// The block row that gives the first draft: 0 or 1.
  std::size_t first_row = 0;
  std::size_t mask_token = 0;
  std::vector<std::int32_t> taps;
  float norm_epsilon = 0;
  /// To be added to the stored weight of every norm.
  float norm_offset = 0;

  RowNorm row_norm = RowNorm::none;
  /// Layer 0 adds to hidden_norm(g), and not to g.
  bool norm_before_residual = false;
  /// The next g has been through the final norm.
  bool feeds_back_normed = false;
  /// At position 0 the embedding is zero.
  bool blanks_first_token = false;

  std::vector<LayerMask> layers;
  /// A sliding window ends at each row of the block and counts that row. If false, it ends before the anchor.
  bool window_moves = true;
  /// The network attends to at most so many positions without a sparse indexer, which the drafters do not run.
  std::size_t dense_positions = kMaxSize;
  /// On queries, keys and values, and on the output.
  bool attention_bias = false;
  bool output_bias = false;
  /// `q_norm` and `k_norm`. With latent attention, each head of a query is normalised with no weight.
  bool head_norms = true;
  /// `q_proj` gives each head its query and then a gate, whose sigmoid multiplies the head's output.
  bool gates_attention = false;
  Latent latent;
  float score_scale = 0;
  /// Each head of a value is normalised, with no weight.
  bool value_norm = false;

  /// Only so many of a head's first entries are rotated, as if they were the whole head.
  std::size_t rotary_dim = 0;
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
  Experts experts;
  Streams streams;
  /// Some matrices are stored in FP8 or FP4. An FP8 one has a scale for each block of so many rows and columns.
  bool is_quantised = false;
  std::array<std::size_t, 2> scale_block{};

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

  [[nodiscard]] bool is_autoregressive() const { return family == Family::eagle3 || family == Family::mtp; }
  /// Whether `dspark:` serves it. `torch:` serves all.
  [[nodiscard]] bool runs_natively() const { return !is_quantised && experts.count == 0 && latent.query_rank == 0; }
  [[nodiscard]] std::size_t row_width() const { return taps.size() * hidden; }
  [[nodiscard]] std::size_t query_width() const { return query_heads * head_dim; }
  [[nodiscard]] std::size_t key_width() const { return key_heads * head_dim; }
  [[nodiscard]] std::size_t max_drafts() const { return is_autoregressive() ? kMaxSize : block_size - first_row; }
  /// The numbers that are kept for a position. An autoregressive drafter keeps g too, to go on from any position.
  [[nodiscard]] std::size_t cached_width() const {
    const std::size_t latent_width = latent.key_rank > 0 ? latent.key_rank + rotary_dim : head_dim;
    return layers.size() * (latent.query_rank > 0 ? latent_width : 2 * key_width()) +
           (is_autoregressive() ? hidden : 0);
  }
  /// A row's own additions to the convolution's weights, as [2 sides, conv_length, groups].
  [[nodiscard]] std::size_t conv_width() const { return 2 * conv_length * hidden / conv_group; }
};

}  // namespace dspark::checkpoint
