#include "drafter/checkpoint/tensors.hpp"

#include <fmt/format.h>

#include <array>

namespace dspark::checkpoint {
namespace {

using Order = Needed::Rows;
/// What the files call a gated MLP's gate, up and down.
using MlpNames = std::array<const char*, 3>;

constexpr MlpNames kUsualMlpNames = {"gate_proj", "up_proj", "down_proj"};

/// How some exporters start a tensor's name, and how it usually starts.
constexpr auto kOtherStarts = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"model.", ""},
    {"logit_head.", ""},
    {"midlayer.", "layers.0."},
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
    switch (model_.family) {
      case Family::block:
        block_drafter();
        break;
      case Family::eagle3:
        eagle3();
        break;
      case Family::mtp:
        mtp_head();
        break;
      case Family::multi_stream:
        multi_stream_drafter();
        break;
    }
    return std::move(needed_);
  }

 private:
  void block_drafter() {
    linear("fc", model_.hidden, model_.row_width());
    norm("hidden_norm");
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      enter(fmt::format("layers.{}.", index));
      layer(model_.hidden);
    }
    enter("");
    norm("norm");
    output_table();
    block_heads();
  }

  void eagle3() {
    linear("fc", model_.hidden, model_.row_width());
    if (model_.row_norm == RowNorm::whole) table("input_norm.weight", {model_.row_width()});
    for (std::size_t tap = 0; model_.row_norm == RowNorm::each_tap && tap < model_.taps.size(); ++tap) {
      norm(fmt::format("fc_norm.{}", tap));
    }
    norm("hidden_norm", "layers.0.hidden_norm");
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      enter(fmt::format("layers.{}.", index));
      layer(index == 0 ? 2 * model_.hidden : model_.hidden);
    }
    enter("");
    norm("norm");
    output_table();
  }

  void mtp_head() {
    const bool qwen = config_.prefix == "mtp.";
    enter("", config_.prefix);
    linear("eh_proj", model_.hidden, 2 * model_.hidden, qwen ? "fc" : "");
    norm("enorm", qwen ? "pre_fc_norm_embedding" : "");
    norm("hnorm", qwen ? "pre_fc_norm_hidden" : "");
    norm("norm", qwen ? "" : "shared_head.norm");
    enter("layers.0.", config_.first_layer());
    layer(model_.hidden);
    enter("");
    output_table();
  }

  void multi_stream_drafter() {
    const std::size_t hidden = model_.hidden;
    const std::size_t rank = model_.markov_rank;
    enter("", config_.first_layer());
    linear("fc", hidden, model_.row_width(), "main_proj");
    norm("hidden_norm", "main_norm");
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      enter(fmt::format("layers.{}.", index), fmt::format("{}{}.", config_.prefix, index));
      for (const std::string part : {"attn", "ffn"}) {
        norm(part + "_norm");
        stream_mixer("hc_" + part, (2 + model_.streams.count) * model_.streams.count, 3);
      }
      shared_key_attention();
      experts("ffn.", {"w1", "w3", "w2"});
    }
    enter("", stored_prefix_);
    if (!model_.streams.mixes_late) stream_mixer("hc_head", model_.streams.count, 1);
    norm("norm");
    table("markov_head.markov_w1.weight", {model_.vocab_size, rank});
    linear("markov_head.markov_w2", model_.vocab_size, rank);
    if (model_.confidence_head) table(kConfidenceWeight, {1, hidden + (model_.confidence_reads_markov ? rank : 0)});
    enter("");
    output_table();
  }

  void layer(std::size_t input_width) {
    model_.latent.key_rank > 0 ? latent_attention() : attention(input_width);
    norm("input_layernorm");
    // Qwen3 gives this name to the norm before the MLP, and Gemma to that of attention's output.
    norm("post_attention_layernorm", model_.output_norms ? "pre_feedforward_layernorm" : "");
    if (model_.output_norms) {
      norm("attention_output_norm", "post_attention_layernorm");
      norm("mlp_output_norm", "post_feedforward_layernorm");
      table("layer_scalar", {1});
    }
    model_.experts.count > 0 ? experts("mlp.", kUsualMlpNames) : mlp("mlp.", model_.intermediate, "mlp.");
    if (model_.conv_length == 0) return;
    for (const std::string conv : {"attention_conv", "mlp_conv"}) {
      table(conv + ".base_kernel", {2, model_.conv_length, model_.hidden});
      linear(conv + ".kernel_projection", model_.conv_width(), model_.hidden);
    }
  }

  void attention(std::size_t input_width) {
    const auto input = [&](const char* name, std::size_t outputs, Order rows, const char* stored_name = "") {
      linear(name, outputs, input_width, stored_name, rows);
      if (model_.attention_bias) bias();
    };
    input("self_attn.q_proj", (model_.gates_attention ? 2 : 1) * model_.query_width(), Order::head_entries);
    input("self_attn.k_proj", model_.key_width(), Order::head_entries);
    input("self_attn.v_proj", model_.key_width(), Order::fixed,
          config_.values_use_key_weights ? "self_attn.k_proj" : "");
    linear("self_attn.o_proj", model_.hidden, model_.query_width());
    if (model_.output_bias) bias();
    if (!model_.head_norms) return;
    table("self_attn.q_norm.weight", {model_.head_dim}, "", Order::head_entries);
    table("self_attn.k_norm.weight", {model_.head_dim}, "", Order::head_entries);
  }

  void latent_attention() {
    const Model::Latent& latent = model_.latent;
    const std::size_t plain_dim = model_.head_dim - model_.rotary_dim;
    linear("self_attn.q_a_proj", latent.query_rank, model_.hidden);
    table("self_attn.q_a_layernorm.weight", {latent.query_rank});
    linear("self_attn.q_b_proj", model_.query_width(), latent.query_rank);
    linear("self_attn.kv_a_proj_with_mqa", latent.key_rank + model_.rotary_dim, model_.hidden);
    table("self_attn.kv_a_layernorm.weight", {latent.key_rank});
    linear("self_attn.kv_b_proj", model_.query_heads * (plain_dim + latent.value_dim), latent.key_rank);
    linear("self_attn.o_proj", model_.hidden, model_.query_heads * latent.value_dim);
  }

  void shared_key_attention() {
    const Model::Latent& latent = model_.latent;
    linear("attn.wq_a", latent.query_rank, model_.hidden);
    table("attn.q_norm.weight", {latent.query_rank});
    linear("attn.wq_b", model_.query_width(), latent.query_rank);
    linear("attn.wkv", model_.head_dim, model_.hidden);
    table("attn.kv_norm.weight", {model_.head_dim});
    table("attn.attn_sink", {model_.query_heads});
    linear("attn.wo_a", latent.output_groups * latent.output_rank, model_.query_width() / latent.output_groups);
    linear("attn.wo_b", model_.hidden, latent.output_groups * latent.output_rank);
  }

  void stream_mixer(const std::string& name, std::size_t outputs, std::size_t parts) {
    table(name + ".weight", {outputs, model_.streams.count * model_.hidden}, name + "_fn");
    table(name + ".base", {outputs}, name + "_base");
    table(name + ".scale", {parts}, name + "_scale");
  }

  void mlp(const std::string& name, std::size_t width, const std::string& stored_name,
           const MlpNames& parts = kUsualMlpNames) {
    linear(name + "gate_proj", width, model_.hidden, stored_name + parts[0]);
    linear(name + "up_proj", width, model_.hidden, stored_name + parts[1]);
    linear(name + "down_proj", model_.hidden, width, stored_name + parts[2]);
  }

  void experts(const std::string& stored_name, const MlpNames& parts) {
    const Model::Experts& experts = model_.experts;
    const bool has_gate = experts.scoring == Scoring::softmax;
    table("mlp.router.weight", {experts.count, model_.hidden}, stored_name + "gate.weight");
    if (has_gate) {
      table("mlp.shared_gate.weight", {1, model_.hidden}, stored_name + "shared_expert_gate.weight");
    } else {
      const char* bias = experts.scoring == Scoring::sigmoid ? "gate.e_score_correction_bias" : "gate.bias";
      table("mlp.router.bias", {experts.count}, stored_name + bias);
    }
    mlp("mlp.shared.", experts.shared_width, stored_name + (has_gate ? "shared_expert." : "shared_experts."), parts);
    for (std::size_t index = 0; index < experts.count; ++index) {
      mlp(fmt::format("mlp.experts.{}.", index), experts.width, fmt::format("{}experts.{}.", stored_name, index),
          parts);
    }
  }

  void output_table() { linear("lm_head", model_.draft_vocab_size, model_.hidden, "", Order::draft_tokens); }

  void block_heads() {
    const std::size_t hidden = model_.hidden;
    const std::size_t rank = model_.markov_rank;
    if (model_.markov != MarkovKind::none) {
      table("markov_head.markov_w1.weight", {model_.vocab_size, rank});
      linear("markov_head.markov_w2", model_.draft_vocab_size, rank, "", Order::draft_tokens);
    }
    if (model_.markov == MarkovKind::gated) linear("markov_head.gate_proj", rank, hidden + rank);
    if (model_.markov == MarkovKind::rnn) linear("markov_head.joint_proj", 3 * rank, 2 * rank + hidden);
    if (model_.markov == MarkovKind::gated || model_.markov == MarkovKind::rnn) bias();
    if (model_.selector_rank > 0) {
      table("candidate_selector.predecessor_codebook", {model_.vocab_size, model_.selector_rank});
      table("candidate_selector.successor_codebook", {model_.vocab_size, model_.selector_rank});
      linear("candidate_selector.hidden_projection", model_.selector_rank, hidden);
    }
    if (model_.confidence_head) {
      table(kConfidenceWeight, {1, hidden + (model_.confidence_reads_markov ? rank : 0)});
      bias();
    }
  }

  /// What the next names begin with, for the drafters and in the files.
  void enter(const std::string& prefix, const std::string& stored_prefix = "") {
    stored_prefix_ = stored_prefix.empty() ? prefix : stored_prefix;
    prefix_ = prefix;
  }

  void table(const std::string& name, Shape shape, const std::string& stored_name = "", Order rows = Order::fixed) {
    needed_.push_back(
        {prefix_ + name, stored_prefix_ + (stored_name.empty() ? name : stored_name), std::move(shape), false, rows});
  }

  void norm(const std::string& name, const std::string& stored_name = "") {
    table(name + ".weight", {model_.hidden}, (stored_name.empty() ? name : stored_name) + ".weight");
  }

  void linear(const std::string& name, std::size_t outputs, std::size_t inputs, const std::string& stored_name = "",
              Order rows = Order::fixed) {
    table(name + ".weight", {outputs, inputs}, (stored_name.empty() ? name : stored_name) + ".weight", rows);
    needed_.back().is_matrix = true;
  }

  /// Of the weight that was listed last.
  void bias() {
    const Needed& weight = needed_.back();
    needed_.push_back(
        {sibling(weight.name, "bias"), sibling(weight.stored_name, "bias"), {weight.shape[0]}, false, weight.rows});
  }

  const Config& config_;
  const Model& model_;
  std::string prefix_;
  std::string stored_prefix_;
  std::vector<Needed> needed_;
};

}  // namespace

std::vector<Needed> needed_tensors(const Config& config) { return List(config).build(); }

std::string sibling(const std::string& weight, std::string_view ending) {
  return weight.substr(0, weight.rfind('.') + 1).append(ending);
}

std::string usual_name(std::string name) {
  if (name == "t2d" || name.starts_with("verifier_") || name.find("rotary_emb.") != std::string::npos) return "";
  for (const auto& [start, usual] : kOtherStarts) {
    if (name.starts_with(start)) name.replace(0, start.size(), usual);
  }
  // An MTP head's copies of the tables, a sparse indexer, and a router's bias for images.
  const auto has = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  if (has(".embed_tokens.") || has(".shared_head.head.") || has(".indexer") || has(".bias_vl")) return "";
  if (name.ends_with("_codebook.weight")) name.erase(name.rfind('.'));
  if (name.ends_with("markov_head.embed.weight")) name.replace(name.rfind("embed"), name.size(), "markov_w1.weight");
  if (name.ends_with("markov_head.head.weight")) name.replace(name.rfind("head"), name.size(), "markov_w2.weight");
  return name;
}

}  // namespace dspark::checkpoint
