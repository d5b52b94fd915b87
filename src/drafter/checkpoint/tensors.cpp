#include "drafter/checkpoint/tensors.hpp"

#include <fmt/format.h>

#include <array>

namespace dspark::checkpoint {
namespace {

using Order = Needed::Rows;

/// How some exporters start a tensor's name, and how it usually starts.
constexpr auto kOtherStarts = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"model.", ""},
    {"logit_head.", ""},
    {"encoder.fc.", "fc."},
    {"encoder.output_norm_enc.", "hidden_norm."},
    {"markov_w", "markov_head.markov_w"},
    {"confidence_proj.", "confidence_head.proj."},
});

class List {
 public:
  explicit List(const Config& config) : config_(config), model_(config.model) {}

  std::vector<Needed> build() && {
    table(kEmbedding, {model_.vocab_size, model_.hidden});
    linear("fc", model_.hidden, model_.row_width());
    table("hidden_norm.weight", {model_.hidden});
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      prefix_ = fmt::format("layers.{}.", index);
      attention();
      rest_of_layer();
    }
    prefix_.clear();
    heads();
    return std::move(needed_);
  }

 private:
  void attention() {
    const bool biased = model_.attention_bias;
    linear("self_attn.q_proj", model_.query_width(), model_.hidden, biased, Order::head_entries);
    linear("self_attn.k_proj", model_.key_width(), model_.hidden, biased, Order::head_entries);
    linear("self_attn.v_proj", model_.key_width(), model_.hidden, biased, Order::fixed,
           config_.values_use_key_weights ? "self_attn.k_proj" : "");
    linear("self_attn.o_proj", model_.hidden, model_.query_width(), biased);
    table("self_attn.q_norm.weight", {model_.head_dim}, Order::head_entries);
    table("self_attn.k_norm.weight", {model_.head_dim}, Order::head_entries);
  }

  void rest_of_layer() {
    const auto norm = [this](const char* name, const char* stored_name) {
      table(name, {model_.hidden}, Order::fixed, stored_name);
    };
    norm("input_layernorm.weight", "");
    // Qwen3 gives this name to the norm before the MLP, and Gemma to that of attention's output.
    norm("post_attention_layernorm.weight", model_.output_norms ? "pre_feedforward_layernorm.weight" : "");
    if (model_.output_norms) {
      norm("attention_output_norm.weight", "post_attention_layernorm.weight");
      norm("mlp_output_norm.weight", "post_feedforward_layernorm.weight");
      table("layer_scalar", {1});
    }
    linear("mlp.gate_proj", model_.intermediate, model_.hidden);
    linear("mlp.up_proj", model_.intermediate, model_.hidden);
    linear("mlp.down_proj", model_.hidden, model_.intermediate);
    if (model_.conv_length == 0) return;
    for (const std::string conv : {"attention_conv", "mlp_conv"}) {
      table(conv + ".base_kernel", {2, model_.conv_length, model_.hidden});
      linear(conv + ".kernel_projection", model_.conv_width(), model_.hidden);
    }
  }

  void heads() {
    const std::size_t hidden = model_.hidden;
    const std::size_t rank = model_.markov_rank;
    table("norm.weight", {hidden});
    linear("lm_head", model_.draft_vocab_size, hidden, false, Order::draft_tokens);
    if (model_.markov != MarkovKind::none) {
      table("markov_head.markov_w1.weight", {model_.vocab_size, rank});
      linear("markov_head.markov_w2", model_.draft_vocab_size, rank, false, Order::draft_tokens);
    }
    if (model_.markov == MarkovKind::gated) linear("markov_head.gate_proj", rank, hidden + rank, true);
    if (model_.markov == MarkovKind::rnn) linear("markov_head.joint_proj", 3 * rank, 2 * rank + hidden, true);
    if (model_.selector_rank > 0) {
      table("candidate_selector.predecessor_codebook", {model_.vocab_size, model_.selector_rank});
      table("candidate_selector.successor_codebook", {model_.vocab_size, model_.selector_rank});
      linear("candidate_selector.hidden_projection", model_.selector_rank, hidden);
    }
    if (model_.confidence_head) {
      table(kConfidenceWeight, {1, hidden + (model_.confidence_reads_markov ? rank : 0)});
      table("confidence_head.proj.bias", {1});
    }
  }

  void table(const std::string& name, Shape shape, Order rows = Order::fixed, const std::string& stored_name = "") {
    needed_.push_back(
        {prefix_ + name, prefix_ + (stored_name.empty() ? name : stored_name), std::move(shape), false, rows});
  }

  void linear(const std::string& name, std::size_t outputs, std::size_t inputs, bool biased = false,
              Order rows = Order::fixed, const std::string& stored_name = "") {
    const std::string& stored = stored_name.empty() ? name : stored_name;
    table(name + ".weight", {outputs, inputs}, rows, stored + ".weight");
    needed_.back().is_matrix = true;
    if (biased) table(name + ".bias", {outputs}, rows, stored + ".bias");
  }

  const Config& config_;
  const Model& model_;
  std::string prefix_;
  std::vector<Needed> needed_;
};

}  // namespace

std::vector<Needed> needed_tensors(const Config& config) { return List(config).build(); }

std::string usual_name(std::string name) {
  if (name == "t2d" || name.starts_with("verifier_") || name.find("rotary_emb.") != std::string::npos) return "";
  for (const auto& [start, usual] : kOtherStarts) {
    if (name.starts_with(start)) name.replace(0, start.size(), usual);
  }
  if (name.ends_with("_codebook.weight")) name.erase(name.rfind('.'));
  return name;
}

}  // namespace dspark::checkpoint
