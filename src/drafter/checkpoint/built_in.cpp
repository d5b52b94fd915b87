// The drafters that come inside their target's checkpoint, and share its config: MTP heads and DeepSeek-V4's DSpark.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "drafter/checkpoint/families.hpp"
#include "drafter/checkpoint/rope.hpp"
#include "dspark/error.hpp"

namespace dspark::checkpoint {
namespace {

constexpr std::size_t kMaxExperts = 4096;
constexpr std::size_t kMaxStreams = 64;
constexpr std::size_t kMaxSinkhornRounds = 1000;
/// A first guess, since V4's config says 1. The tensors have the last word.
constexpr std::size_t kUsualStages = 3;

enum class Layer { qwen_dense, qwen_experts, glm, latent };

struct MtpType {
  std::string_view model_type;
  std::string_view name;
  Layer layer;
};

constexpr std::array<MtpType, 8> kMtpTypes = {{
    {"qwen3_5", "Qwen3.5 MTP", Layer::qwen_dense},
    {"qwen3_5_moe", "Qwen3.5 MoE MTP", Layer::qwen_experts},
    {"qwen3_next", "Qwen3-Next MTP", Layer::qwen_experts},
    {"glm4_moe", "GLM-4 MTP", Layer::glm},
    {"glm4_moe_lite", "GLM-4.7-Flash MTP", Layer::latent},
    {"glm_moe_dsa", "GLM-5 MTP", Layer::latent},
    {"deepseek_v3", "DeepSeek-V3 MTP", Layer::latent},
    {"deepseek_v32", "DeepSeek-V3.2 MTP", Layer::latent},
}};

std::string model_type_of(const Json& root) {
  std::string type = text_of(member(root, "model_type"));
  if (type.ends_with("_text")) type.erase(type.rfind('_'));
  return type;
}

Keys text_model_keys(const Json& root) {
  return Keys({member(root, "text_config").is_object() ? &member(root, "text_config") : &root});
}

/// Whether a tensor is quantised is decided by its own type. This only says how its scales would be laid out.
void read_storage(const Json& root, Config& config) {
  const Json& text = member(root, "text_config");
  config.ties_tables = member(root, "tie_word_embeddings") == true || member(text, "tie_word_embeddings") == true;
  const Keys quantisation({&member(root, "quantization_config"), &member(text, "quantization_config")});
  const Setting block = quantisation("weight_block_size");
  if (!block.given()) return;
  if (!block.value.is_array() || block.value.size() != 2) block.refuse("a list of two sizes");
  for (std::size_t side = 0; side < 2; ++side) {
    config.model.scale_block.at(side) = Setting{block.key, block.written, block.value[side]}.integer();
  }
}

void read_routing(const Keys& keys, const Setting& count, const Setting& active, Model::Experts& experts) {
  experts.count = count.integer({.highest = kMaxExperts});
  experts.active = active.integer({.highest = experts.count});
  experts.width = keys("moe_intermediate_size").integer();
  if (const Setting normed = keys("norm_topk_prob"); !normed.flag(true)) normed.refuse("true");
  if (experts.scoring == Scoring::softmax) {
    experts.shared_width = keys("shared_expert_intermediate_size").integer();
    return;
  }
  const char* scoring = experts.scoring == Scoring::sigmoid ? "sigmoid" : "sqrtsoftplus";
  if (const Setting given = keys("scoring_func"); given.given() && given.value != scoring) given.refuse(scoring);
  experts.shared_width = experts.width * keys("n_shared_experts").integer({.highest = kMaxExperts, .if_absent = 1});
  experts.scale = static_cast<float>(keys("routed_scaling_factor").positive());
}

void read_mtp_experts(const Keys& keys, bool is_qwen, Model::Experts& experts) {
  experts.scoring = is_qwen ? Scoring::softmax : Scoring::sigmoid;
  read_routing(keys, keys({"n_routed_experts", "num_experts"}), keys("num_experts_per_tok"), experts);
  if (is_qwen) return;
  experts.groups = keys("n_group").integer({.highest = std::max<std::size_t>(experts.count / 2, 1), .if_absent = 1});
  if (experts.count % experts.groups != 0) keys("n_group").refuse("a divisor of the number of experts");
  const std::size_t fewest = (experts.active * experts.groups + experts.count - 1) / experts.count;
  experts.kept_groups = keys("topk_group").integer({fewest, experts.groups, 1});
}

/// The part of a head that is rotated comes last, and pairs neighbours.
void read_low_rank_queries(const Keys& keys, Model& model) {
  model.query_heads = keys("num_attention_heads").integer({.highest = kMaxHeadDim});
  model.key_heads = 1;
  model.head_norms = false;
  model.latent.query_rank = keys("q_lora_rank").integer();
  model.rotary_dim = keys("qk_rope_head_dim").integer({.highest = kMaxHeadDim});
  if (model.rotary_dim % 2 != 0) keys("qk_rope_head_dim").refuse("even, since RoPE turns pairs");
  if (const Setting pairs = keys("rope_interleave"); !pairs.flag(true)) pairs.refuse("true");
}

void read_latent_attention(const Keys& keys, Model& model) {
  read_low_rank_queries(keys, model);
  model.latent.key_rank = keys("kv_lora_rank").integer({.highest = kMaxHeadDim});
  model.latent.value_dim = keys("v_head_dim").integer({.highest = kMaxHeadDim});
  model.head_dim = model.rotary_dim + keys("qk_nope_head_dim").integer({.highest = kMaxHeadDim});
  model.score_scale = 1 / std::sqrt(static_cast<float>(model.head_dim));
  model.dense_positions = keys("index_topk").integer({.lowest = 2, .if_absent = kMaxSize});
}

void read_streams(const Keys& keys, bool is_v41, Model& model) {
  model.streams = {.count = keys("hc_mult").integer({.highest = kMaxStreams}),
                   .sinkhorn_rounds = keys("hc_sinkhorn_iters").integer({.highest = kMaxSinkhornRounds}),
                   .epsilon = static_cast<float>(keys("hc_eps").positive()),
                   .mixes_late = is_v41};
}

void read_v4_attention(const Keys& keys, bool is_v41, Model& model) {
  read_low_rank_queries(keys, model);
  model.head_dim = keys("head_dim").integer({model.rotary_dim, kMaxHeadDim});
  model.score_scale = 1 / std::sqrt(static_cast<float>(model.head_dim));
  model.head_norms = !is_v41;
  model.latent.output_rank = keys("o_lora_rank").integer();
  model.latent.output_groups = keys("o_groups").integer({.highest = model.query_heads});
  if (model.query_heads % model.latent.output_groups != 0) keys("o_groups").refuse("a divisor of num_attention_heads");
  // The config's rope_scaling is for the target's compressed layers.
  model.rope_theta = static_cast<float>(keys("rope_theta").positive());
  model.window_moves = false;
  model.layers.assign(kUsualStages, {.sliding_window = keys("sliding_window").integer()});
}

}  // namespace

std::optional<Config> read_mtp(const Json& root) {
  const auto* type = std::ranges::find(kMtpTypes, model_type_of(root), &MtpType::model_type);
  // A drafter of its own may have kept its target's model_type.
  const std::string architectures = member(root, "architectures").dump();
  const bool is_target = architectures.find("ForC") != std::string::npos &&
                         !Keys({&root, &member(root, "dflash_config")})("block_size").given();
  if (type == kMtpTypes.end() || !is_target) return {};

  const Keys keys = text_model_keys(root);
  const bool is_qwen = type->layer == Layer::qwen_dense || type->layer == Layer::qwen_experts;
  Config config;
  config.packaging = {.name = type->name, .rope_theta = kUsualRopeTheta, .rotary_share = is_qwen ? 0.25 : 0.5};
  Model& model = config.model;
  model.family = Family::mtp;
  read_basics(keys, model);
  read_storage(root, config);
  const std::size_t depth = keys("num_hidden_layers").integer();
  config.prefix = is_qwen ? "mtp." : fmt::format("layers.{}.", depth);
  model.taps = {static_cast<std::int32_t>(depth)};
  model.layers.resize(1);
  model.window_moves = false;
  model.feeds_back_normed = true;
  model.gates_attention = is_qwen;
  model.norm_offset = is_qwen ? 1 : 0;
  model.blanks_first_token = !is_qwen;
  if (const Setting gate = keys("attn_output_gate"); is_qwen && !gate.flag(true)) gate.refuse("true");

  if (type->layer == Layer::latent) {
    read_latent_attention(keys, model);
  } else {
    read_attention_heads(keys, keys("num_key_value_heads"), keys("head_dim"), model);
  }
  read_rope(keys, config.packaging, model);
  if (type->layer == Layer::qwen_dense) {
    model.intermediate = keys("intermediate_size").integer();
  } else {
    read_mtp_experts(keys, is_qwen, model.experts);
  }
  return config;
}

std::optional<Config> read_deepseek_v4(const Json& root) {
  const std::string type = model_type_of(root);
  const bool is_v41 = type == "deepseek_v41";
  const bool has_streams = type == "deepseek_v4" || is_v41 || type.starts_with("qwen4");
  const Keys keys = text_model_keys(root);
  if (!has_streams || keys("block_size").given() || member(root, "dflash_config").is_object()) return {};
  if (!keys("dspark_block_size").given() || type.starts_with("qwen4")) {
    throw ConfigError(
        "it has no DSpark drafter, and the MTP heads of DeepSeek-V4 and Qwen4, which read several residual streams, "
        "are not supported; use a release with dspark_block_size");
  }

  Config config;
  config.packaging.name = is_v41 ? "DeepSeek-V4.1 DSpark" : "DeepSeek-V4 DSpark";
  config.prefix = "mtp.";
  Model& model = config.model;
  model.family = Family::multi_stream;
  read_basics(keys, model);
  read_storage(root, config);
  model.block_size = keys("dspark_block_size").integer({.highest = kMaxBlockSize});
  model.mask_token = keys("dspark_noise_token_id").integer({0, model.vocab_size - 1});
  model.taps = taps_in(keys({{"dspark_target_layer_ids", is_v41 ? each_minus_one : nullptr}}));
  read_v4_attention(keys, is_v41, model);
  read_streams(keys, is_v41, model);

  const auto own_or_targets = [&](const std::string& key) {
    const Setting own = keys(("dspark_" + key).c_str());
    return own.given() ? own : keys(key.c_str());
  };
  model.experts.scoring = Scoring::root_of_softplus;
  read_routing(keys, own_or_targets("n_routed_experts"), own_or_targets("num_experts_per_tok"), model.experts);
  const Setting limit = keys("swiglu_limit");
  model.experts.limit = limit.value == 0 ? 0 : static_cast<float>(limit.positive(0));
  model.markov = MarkovKind::vanilla;
  model.markov_rank = keys("dspark_markov_rank").integer();
  model.confidence_head = model.confidence_reads_markov = true;
  return config;
}

}  // namespace dspark::checkpoint
