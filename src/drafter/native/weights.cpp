#include "drafter/native/weights.hpp"

#include <fmt/format.h>

#include <initializer_list>
#include <string>

namespace dspark::native {
namespace {

class Loader {
 public:
  Loader(Checkpoint& checkpoint, Machine& machine, WeightFormat format)
      : checkpoint_(checkpoint), config_(checkpoint.config()), machine_(machine), format_(format) {}

  BackboneWeights backbone() {
    BackboneWeights weights = {
        .embedding = table("embed_tokens", config_.hidden),
        .context = linear({"fc"}, config_.hidden, config_.row_width()),
        .context_norm = norm("hidden_norm", config_.hidden),
        .layers = {},
    };
    for (std::size_t index = 0; index < config_.layers; ++index) weights.layers.push_back(layer(index));
    return weights;
  }

  HeadWeights heads() {
    const std::size_t hidden = config_.hidden;
    const std::size_t rank = config_.markov_rank;
    HeadWeights weights;
    weights.final_norm = norm("norm", hidden);
    weights.vocabulary = linear({"lm_head"}, config_.vocab_size, hidden);
    if (config_.markov != MarkovKind::none) {
      weights.markov_embedding = table("markov_head.markov_w1", rank);
      weights.markov_output = linear({"markov_head.markov_w2"}, config_.vocab_size, rank);
    }
    if (config_.markov == MarkovKind::gated) {
      weights.markov_mixer = linear({"markov_head.gate_proj"}, rank, hidden + rank, /*biased=*/true);
    } else if (config_.markov == MarkovKind::rnn) {
      weights.markov_mixer = linear({"markov_head.joint_proj"}, 3 * rank, 2 * rank + hidden, /*biased=*/true);
    }
    if (config_.confidence_head) {
      const std::size_t width = hidden + (config_.confidence_reads_markov ? rank : 0);
      weights.confidence = checkpoint_.take("confidence_head.proj.weight", {1, width}).to_floats();
      weights.confidence_bias = checkpoint_.take("confidence_head.proj.bias", {1}).to_floats().front();
    }
    return weights;
  }

 private:
  LayerWeights layer(std::size_t index) {
    const auto in_layer = [index](const char* name) { return fmt::format("layers.{}.{}", index, name); };
    const std::size_t hidden = config_.hidden;
    const bool biased = config_.attention_bias;
    return {
        .input_norm = norm(in_layer("input_layernorm"), hidden),
        .query = linear({in_layer("self_attn.q_proj")}, config_.query_width(), hidden, biased),
        .key_value =
            linear({in_layer("self_attn.k_proj"), in_layer("self_attn.v_proj")}, config_.key_width(), hidden, biased),
        .query_norm = norm(in_layer("self_attn.q_norm"), config_.head_dim),
        .key_norm = norm(in_layer("self_attn.k_norm"), config_.head_dim),
        .attention_output = linear({in_layer("self_attn.o_proj")}, hidden, config_.query_width(), biased),
        .mlp_norm = norm(in_layer("post_attention_layernorm"), hidden),
        .gate_up = linear({in_layer("mlp.gate_proj"), in_layer("mlp.up_proj")}, config_.intermediate, hidden),
        .down = linear({in_layer("mlp.down_proj")}, hidden, config_.intermediate),
    };
  }

  std::vector<float> norm(const std::string& name, std::size_t width) {
    return checkpoint_.take(name + ".weight", {width}).to_floats();
  }

  /// A row for each token. Left in the file, a step would wait for the disk, and die if the file were overwritten.
  Tensor table(const std::string& name, std::size_t width) {
    return checkpoint_.take(name + ".weight", {config_.vocab_size, width}).detached();
  }

  /// Projections of one input become one matrix. `outputs` counts those of each.
  Matrix linear(std::initializer_list<std::string> names, std::size_t outputs, std::size_t inputs,
                bool biased = false) {
    std::vector<Tensor> parts;
    std::vector<float> bias;
    for (const std::string& name : names) {
      parts.push_back(checkpoint_.take(name + ".weight", {outputs, inputs}));
      if (!biased) continue;
      const std::vector<float> part = checkpoint_.take(name + ".bias", {outputs}).to_floats();
      bias.insert(bias.end(), part.begin(), part.end());
    }
    return {machine_, format_, parts, std::move(bias)};
  }

  Checkpoint& checkpoint_;
  const Config& config_;
  Machine& machine_;
  WeightFormat format_;
};

}  // namespace

Weights load_weights(Checkpoint& checkpoint, Machine& machine, WeightFormat format) {
  Loader loader(checkpoint, machine, format);
  Weights weights = {loader.backbone(), loader.heads()};
  checkpoint.require_all_taken();
  return weights;
}

}  // namespace dspark::native
