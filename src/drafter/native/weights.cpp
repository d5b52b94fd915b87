#include "drafter/native/weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <string>

#include "base/log.hpp"

namespace dspark::native {
namespace {

using checkpoint::Family;
using checkpoint::MarkovKind;
using checkpoint::RowNorm;

/// Cuts a tensor into twice `pairs` runs, and gives the even ones and the odd ones.
std::array<Tensor, 2> unzip(const Tensor& tensor, std::size_t pairs) {
  const std::size_t run = tensor.values().size() / (2 * pairs);
  std::array<std::vector<std::uint16_t>, 2> halves;
  for (std::size_t index = 0; index < 2 * pairs; ++index) {
    std::ranges::copy(tensor.values().subspan(index * run, run), std::back_inserter(halves.at(index % 2)));
  }
  return {Tensor(std::move(halves[0]), tensor.columns()), Tensor(std::move(halves[1]), tensor.columns())};
}

class Loader {
 public:
  Loader(const checkpoint::Checkpoint& checkpoint, Machine& machine, WeightFormat format)
      : checkpoint_(checkpoint), model_(checkpoint.model()), machine_(machine), format_(format) {}

  BackboneWeights backbone() {
    BackboneWeights weights;
    weights.embedding = read_tensor(checkpoint_, checkpoint::kEmbedding);
    if (model_.family == Family::mtp) {
      weights.embedding_norm = norm("enorm");
      weights.state_norm = norm("hnorm");
      weights.joiner = fine_linear({"eh_proj"});
    } else {
      weights.context = fine_linear({"fc"});
      (model_.family == Family::block ? weights.context_norm : weights.state_norm) = norm("hidden_norm");
    }
    if (model_.family == Family::eagle3) weights.embedding_norm = norm("layers.0.input_layernorm");
    if (model_.row_norm == RowNorm::whole) weights.row_norms = {norm("input_norm")};
    for (std::size_t tap = 0; model_.row_norm == RowNorm::each_tap && tap < model_.taps.size(); ++tap) {
      weights.row_norms.push_back(norm(fmt::format("fc_norm.{}", tap)));
    }
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      weights.layers.push_back(layer(fmt::format("layers.{}.", index)));
    }
    return weights;
  }

  HeadWeights heads() {
    HeadWeights weights;
    weights.final_norm = norm("norm");
    weights.vocabulary = table("lm_head.weight", weights.vocabulary_rows);
    weights.tokens = checkpoint_.draft_tokens();
    if (model_.markov != MarkovKind::none) {
      weights.markov_embedding = read_tensor(checkpoint_, "markov_head.markov_w1.weight");
      weights.markov_output = table("markov_head.markov_w2.weight", weights.markov_output_rows);
    }
    if (model_.markov == MarkovKind::gated)
      weights.markov_mixer = fine_linear({"markov_head.gate_proj"}, /*biased=*/true);
    if (model_.markov == MarkovKind::rnn)
      weights.markov_mixer = fine_linear({"markov_head.joint_proj"}, /*biased=*/true);
    if (model_.selector_rank > 0) {
      weights.selector = {read_tensor(checkpoint_, "candidate_selector.predecessor_codebook"),
                          read_tensor(checkpoint_, "candidate_selector.successor_codebook"),
                          fine_linear({"candidate_selector.hidden_projection"})};
    }
    if (model_.confidence_head) {
      weights.confidence = floats(checkpoint::kConfidenceWeight);
      weights.confidence_bias = floats("confidence_head.proj.bias").front();
    }
    return weights;
  }

 private:
  LayerWeights layer(const std::string& in) {
    const bool biased = model_.attention_bias;
    return {
        .attention =
            branch(in + "attention", in + "input_layernorm", linear({in + "self_attn.o_proj"}, model_.output_bias)),
        .query =
            model_.gates_attention ? gated_queries(in + "self_attn.q_proj") : linear({in + "self_attn.q_proj"}, biased),
        .key_value = linear({in + "self_attn.k_proj", in + "self_attn.v_proj"}, biased),
        .query_norm = model_.head_norms ? norm(in + "self_attn.q_norm") : std::vector<float>(),
        .key_norm = model_.head_norms ? norm(in + "self_attn.k_norm") : std::vector<float>(),
        .mlp = branch(in + "mlp", in + "post_attention_layernorm", linear({in + "mlp.down_proj"})),
        .gate_up = linear({in + "mlp.gate_proj", in + "mlp.up_proj"}),
        .output_scale = model_.output_norms ? floats(in + "layer_scalar").front() : 1,
    };
  }

  BranchWeights branch(const std::string& name, const std::string& input_norm, Matrix output) {
    BranchWeights weights;
    weights.input_norm = norm(input_norm);
    weights.output = std::move(output);
    if (model_.output_norms) weights.output_norm = norm(name + "_output_norm");
    if (model_.conv_length > 0) {
      weights.conv_base = floats(name + "_conv.base_kernel");
      weights.conv_projection = fine_linear({name + "_conv.kernel_projection"});
    }
    return weights;
  }

  std::vector<float> floats(const std::string& name) { return read_tensor(checkpoint_, name).to_floats(); }

  std::vector<float> norm(const std::string& name) {
    std::vector<float> weights = floats(name + ".weight");
    for (float& weight : weights) weight += model_.norm_offset;
    return weights;
  }

  /// The checkpoint has each head's query and then its gate, but attention wants the queries side by side.
  Matrix gated_queries(const std::string& name) {
    std::vector<float> bias;
    if (model_.attention_bias) {
      for (const Tensor& half : unzip(read_tensor(checkpoint_, name + ".bias"), model_.query_heads)) {
        std::ranges::copy(half.to_floats(), std::back_inserter(bias));
      }
    }
    return {machine_, format_, unzip(read_tensor(checkpoint_, name + ".weight"), model_.query_heads), std::move(bias)};
  }

  /// A matrix with a row for each token. With int4 it only picks candidates, and the rows are kept to score them.
  Matrix table(const std::string& name, Tensor& kept_for_int4) {
    Tensor rows = read_tensor(checkpoint_, name);
    Matrix matrix(machine_, format_ == WeightFormat::int4 ? WeightFormat::int2 : format_, {&rows, 1});
    if (format_ == WeightFormat::int4) kept_for_int4 = std::move(rows);
    return matrix;
  }

  Matrix linear(std::initializer_list<std::string> names, bool biased = false) { return stack(names, biased, format_); }

  /// Never coarser than int8: for a small matrix, and for the target's rows, whose outliers 8 bits would not hold.
  Matrix fine_linear(std::initializer_list<std::string> names, bool biased = false) {
    return stack(names, biased, format_ == WeightFormat::int4 ? WeightFormat::int8 : format_);
  }

  /// Projections of one input become one matrix.
  Matrix stack(std::initializer_list<std::string> names, bool biased, WeightFormat format) {
    std::vector<Tensor> parts;
    std::vector<float> bias;
    for (const std::string& name : names) {
      parts.push_back(read_tensor(checkpoint_, name + ".weight"));
      if (biased) std::ranges::copy(floats(name + ".bias"), std::back_inserter(bias));
    }
    return {machine_, format, parts, std::move(bias)};
  }

  const checkpoint::Checkpoint& checkpoint_;
  const checkpoint::Model& model_;
  Machine& machine_;
  WeightFormat format_;
};

}  // namespace

Weights load_weights(const checkpoint::Checkpoint& checkpoint, Machine& machine, WeightFormat format) {
  if (std::ranges::any_of(needed_tensors(checkpoint.config()),
                          [&](const auto& needed) { return checkpoint.stored(needed.name).dtype != "BF16"; })) {
    log::warn("the checkpoint holds float16 or float32 tensors, which this drafter rounds to bfloat16");
  }
  // A matrix is in memory twice while it is rearranged. The heads have the largest, so they come first.
  Loader loader(checkpoint, machine, format);
  return {loader.heads(), loader.backbone()};
}

}  // namespace dspark::native
