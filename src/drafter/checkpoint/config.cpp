#include "drafter/checkpoint/config.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "drafter/checkpoint/families.hpp"
#include "drafter/checkpoint/rope.hpp"

namespace dspark::checkpoint {
namespace {

constexpr std::size_t kMaxTaps = 256;

Json negated(const Json& value) { return value.is_boolean() ? Json(!value.get<bool>()) : value; }
Json is_zero(const Json& value) { return value.is_number_unsigned() && value <= 1 ? Json(value == 0) : value; }

void read_sizes(const Keys& keys, const TargetSetting& of_target, Config& config) {
  Model& model = config.model;
  const bool gemma = config.packaging.has_gemma_layers;
  config.values_use_key_weights = gemma && keys("attention_k_eq_v").flag();
  model.hidden = keys("hidden_size").integer();
  model.intermediate = keys("intermediate_size").integer();
  model.layers.resize(keys("num_hidden_layers").integer({.highest = kMaxLayers}));
  read_attention_heads(keys, keys(config.values_use_key_weights ? "num_global_key_value_heads" : "num_key_value_heads"),
                       keys(gemma ? "global_head_dim" : "head_dim"), model);

  Setting vocabulary = keys("vocab_size");
  if (!vocabulary.given()) vocabulary.written = vocabulary.value = of_target(config, "vocab_size");
  if (!vocabulary.given()) vocabulary.refuse("known; give the target's folder or hub id");
  model.vocab_size = vocabulary.integer({.lowest = 2});
  model.draft_vocab_size = keys("draft_vocab_size").integer({2, model.vocab_size, model.vocab_size});
}

bool first_row_predicts(const Json& root, const Keys& keys, const Config& config) {
  // Older speculators files tell only by the number of drafts that they propose.
  const Json& methods = member(member(root, "speculators_config"), "proposal_methods");
  const bool whole_block = methods.is_array() && !methods.empty() &&
                           member(methods.front(), "speculative_tokens") == config.model.block_size;
  const Setting predicts =
      keys({"sample_from_anchor", {"dspark_bonus_anchor", negated}, {"logits_start", is_zero}, "shift_label"});
  if (!predicts.given() && config.packaging.name == "z-lab DFlash" &&
      keys({"markov_rank", "dspark_markov_rank"}).value > 0) {
    predicts.refuse("true or false in a DFlash drafter with a markov_rank, since such forks differ in it");
  }
  return predicts.flag(config.packaging.first_row_predicts || whole_block);
}

void read_block(const Json& root, const Keys& keys, Config& config) {
  Model& model = config.model;
  const Setting size = keys({"block_size", "dspark_block_size"});
  model.block_size = size.integer({.highest = kMaxBlockSize, .if_absent = config.packaging.block_size});
  model.first_row = first_row_predicts(root, keys, config) ? 0 : 1;
  if (model.max_drafts() == 0) size.refuse("2 or more, since the first row gives no draft");
  model.mask_token = keys({"mask_token_id", "dspark_noise_token_id"}).integer({0, model.vocab_size - 1});
}

/// One for each of the drafter's layers, from layer 1 of the target to its last but two.
Json spread_taps(std::size_t depth, std::size_t count) {
  if (count == 1) return Json::array({depth / 2});
  Json taps = Json::array();
  for (std::size_t i = 0; i < count; ++i) {
    taps.push_back(std::lrint(1 + static_cast<double>(i * (depth - 4)) / static_cast<double>(count - 1)));
  }
  return taps;
}

/// They are not checked against num_target_layers, which some trainers set to the number of taps.
void read_taps(const Keys& keys, Config& config) {
  Setting taps = keys({"target_layer_ids",
                       "dspark_target_layer_ids",
                       {"aux_hidden_state_layer_ids", each_minus_one},
                       {"eagle_aux_hidden_state_layer_ids", each_minus_one}});
  if (!taps.given() && config.packaging.spreads_taps && keys("num_target_layers").given()) {
    taps.written = taps.value = spread_taps(keys("num_target_layers").integer({4}), config.model.layers.size());
  }
  config.model.taps = taps_in(taps);
}

void read_last_tap(const Keys& keys, const TargetSetting& of_target, Config& config) {
  if (!config.packaging.last_tap_is_normed) return;
  std::vector<std::int32_t>& taps = config.model.taps;
  Json depth = keys("num_target_layers").value;
  if (depth.is_null() || depth == taps.size()) depth = of_target(config, "num_hidden_layers");
  config.taps_final_norm = depth == taps.back() + 1;
  if (config.taps_final_norm) ++taps.back();
}

/// As transformers derives them where `layer_types` is absent.
std::vector<bool> implied_sliding_layers(const Keys& keys, const Config& config) {
  constexpr std::size_t kUsualFullLayers = 28;
  std::vector<bool> sliding(config.model.layers.size(), config.packaging.slides_inclusively);
  if (keys("use_sliding_window").flag() && keys("sliding_window").given()) {
    const std::size_t full = keys("max_window_layers").integer({.lowest = 0, .if_absent = kUsualFullLayers});
    for (std::size_t layer = full; layer < sliding.size(); ++layer) sliding[layer] = true;
  }
  return sliding;
}

std::vector<bool> sliding_layers(const Keys& keys, const Config& config) {
  const std::size_t count = config.model.layers.size();
  const Setting types = keys("layer_types");
  std::vector<bool> sliding = types.given() ? std::vector<bool>() : implied_sliding_layers(keys, config);
  for (const Json& type : types.value) {
    if (type == "sliding_attention" || type == "full_attention") sliding.push_back(type == "sliding_attention");
  }
  if (types.given() && (!types.value.is_array() || types.value.size() != count || sliding.size() != count)) {
    types.refuse(fmt::format("full_attention or sliding_attention for each of the {} num_hidden_layers", count));
  }
  const bool use_swa = keys("use_swa").flag();
  if (std::ranges::count(sliding, true) == 0) {
    sliding.assign(count, use_swa);
  } else if (config.packaging.has_gemma_layers) {
    types.refuse("full_attention throughout in a Gemma drafter");
  } else if (!use_swa && !keys("use_sliding_window").flag(config.packaging.slides_inclusively)) {
    keys("use_sliding_window").refuse("true beside sliding_attention layers, or their trainer had no window");
  }
  return sliding;
}

void read_masks(const Keys& keys, Config& config) {
  Model& model = config.model;
  const std::vector<bool> sliding = sliding_layers(keys, config);
  const Setting causal = keys({"is_causal", "causal", "dflash_query_causal"});
  const bool sliding_is_causal = !keys("sliding_window_non_causal").flag(!config.packaging.sliding_is_causal);
  model.window_moves = config.packaging.window_moves;
  for (std::size_t layer = 0; layer < sliding.size(); ++layer) {
    model.layers[layer].causal = causal.flag(sliding[layer] && sliding_is_causal);
    if (!sliding[layer]) continue;
    model.layers[layer].sliding_window = keys({"sliding_window", "swa_window_size"}).integer({model.block_size}) +
                                         (config.packaging.slides_inclusively ? 1 : 0);
  }
}

void read_layers(const Keys& keys, Config& config) {
  Model& model = config.model;
  const bool gemma = config.packaging.has_gemma_layers;
  const Setting activation = keys(gemma ? "hidden_activation" : "hidden_act");
  const char* expected = gemma ? "gelu_pytorch_tanh" : "silu";
  if (activation.given() && activation.value != expected) activation.refuse(expected);
  model.activation = gemma ? Activation::gelu : Activation::silu;
  model.value_norm = model.output_norms = gemma;
  if (gemma) model.score_scale = 1;
  model.norm_epsilon = static_cast<float>(keys("rms_norm_eps").positive());
  model.attention_bias = model.output_bias = keys("attention_bias").flag();
  config.interleaved_heads = !keys({"rope_is_neox_style", "is_neox_style"}).flag(true);
  read_rope(keys, config.packaging, model);

  model.conv_length = keys("conv_kernel_size").integer({config.packaging.has_selector ? 1U : 0U, kMaxBlockSize, 0});
  if (model.conv_length == 0) return;
  model.conv_group = keys("conv_group_size").integer();
  if (model.hidden % model.conv_group != 0) keys("conv_group_size").refuse("a divisor of hidden_size");
}

void read_scales(const Keys& keys, Config& config) {
  Model& model = config.model;
  const Setting embedding = keys("input_embedding_scale");
  config.embedding_scale_given = embedding.given();
  const double usual = config.packaging.has_gemma_layers ? std::sqrt(static_cast<double>(model.hidden)) : 1;
  model.embedding_scale = static_cast<float>(embedding.positive(usual));
  model.logit_scale = static_cast<float>(keys("output_multiplier").positive(1));
  const Setting cap = keys("final_logit_softcapping");
  model.logit_cap = cap.value == 0 ? 0 : static_cast<float>(cap.positive(0));
}

MarkovKind markov_kind(const Keys& keys) {
  const Setting kind = keys({{"markov_head_type", lower_case}, {"dspark_markov_head_type", lower_case}});
  if (!kind.given() || kind.value == "vanilla") return MarkovKind::vanilla;
  if (kind.value == "gated") return MarkovKind::gated;
  if (kind.value == "rnn") return MarkovKind::rnn;
  kind.refuse("one of vanilla, gated, rnn");
}

void read_heads(const Keys& keys, Config& config) {
  Model& model = config.model;
  const Setting markov_rank = keys({"markov_rank", "dspark_markov_rank"});
  model.markov_rank = markov_rank.integer({.lowest = 0, .if_absent = 0});
  if (model.markov_rank > 0) model.markov = markov_kind(keys);
  model.selector_rank = keys("selector_rank").integer({config.packaging.has_selector ? 1U : 0U, kMaxSize, 0});
  if (model.selector_rank > 0) {
    if (model.markov_rank > 0) markov_rank.refuse("0 beside a selector, which takes the Markov head's place");
    model.selector_candidates = keys("selector_top_k").integer({1, model.draft_vocab_size});
  }
  // Only a first guess: the tensors have the last word.
  model.confidence_head = keys("enable_confidence_head").flag();
  model.confidence_reads_markov = keys("confidence_head_with_markov").flag();
}

}  // namespace

Json each_minus_one(const Json& value) {
  Json taps = value;
  for (Json& id : taps) {
    if (id.is_number_unsigned() && id <= kMaxSize) id = id.get<std::int64_t>() - 1;
  }
  return taps;
}

Json lower_case(const Json& value) {
  std::string text = text_of(value);
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text.empty() ? value : Json(text);
}

std::vector<std::int32_t> taps_in(const Setting& taps) {
  const Json& ids = taps.value;
  if (!ids.is_array() || ids.empty() || ids.size() > kMaxTaps ||
      !std::all_of(ids.begin(), ids.end(), std::mem_fn(&Json::is_number_integer))) {
    taps.refuse("a list of layer numbers");
  }
  std::vector<std::int32_t> layers;
  for (const Json& id : ids) {
    // As a double, because no integer type holds both ends of JSON's range.
    const auto layer = id.get<double>();
    if (layer < (layers.empty() ? -1 : layers.back() + 1) || layer >= kMaxSize) {
      taps.refuse("strictly increasing, from the embedding up");
    }
    layers.push_back(static_cast<std::int32_t>(layer));
  }
  return layers;
}

void read_attention_heads(const Keys& keys, const Setting& key_heads, const Setting& head_dim, Model& model) {
  model.query_heads = keys("num_attention_heads").integer();
  model.key_heads = key_heads.integer({.if_absent = model.query_heads});
  if (model.query_heads % model.key_heads != 0) {
    key_heads.refuse(fmt::format("a divisor of num_attention_heads ({})", model.query_heads));
  }
  model.head_dim = head_dim.integer({.highest = kMaxHeadDim, .if_absent = model.hidden / model.query_heads});
  if (model.head_dim % 2 != 0) head_dim.refuse("even, since RoPE turns pairs");
  model.score_scale = 1 / std::sqrt(static_cast<float>(model.head_dim));
}

void read_basics(const Keys& keys, Model& model) {
  model.hidden = keys("hidden_size").integer();
  model.vocab_size = model.draft_vocab_size = keys("vocab_size").integer({.lowest = 2});
  model.norm_epsilon = static_cast<float>(keys("rms_norm_eps").positive());
  if (const Setting kind = keys("hidden_act"); kind.given() && kind.value != "silu") kind.refuse("silu");
}

Config parse_config(std::string_view text, const TargetSetting& of_target) {
  const Json root = parse_object(text, "it");
  for (const auto read : {read_eagle3, read_deepseek_v4, read_mtp}) {
    if (std::optional<Config> config = read(root)) return *std::move(config);
  }
  const Keys keys({&root, &member(root, "transformer_layer_config"), &member(root, "dflash_config")});
  Config config;
  config.packaging = recognise(root, keys);
  config.named_target = text_of(member(member(member(root, "speculators_config"), "verifier"), "name_or_path"));
  config.target_embedding_name = text_of(keys("target_embed_tokens_name").value);
  config.target_output_name = text_of(keys("target_lm_head_name").value);
  read_sizes(keys, of_target, config);
  read_block(root, keys, config);
  read_taps(keys, config);
  read_last_tap(keys, of_target, config);
  read_masks(keys, config);
  read_layers(keys, config);
  read_scales(keys, config);
  read_heads(keys, config);
  return config;
}

}  // namespace dspark::checkpoint
