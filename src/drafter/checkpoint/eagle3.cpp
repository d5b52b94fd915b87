// EAGLE-3 and EAGLE-3.1, as four trainers save them.
#include <fmt/format.h>

#include "drafter/checkpoint/families.hpp"
#include "drafter/checkpoint/rope.hpp"
#include "dspark/error.hpp"

namespace dspark::checkpoint {
namespace {

constexpr std::string_view kSpeculatorsEagle3 = "speculators EAGLE-3";
constexpr std::string_view kDeepSpecEagle3 = "DeepSpec EAGLE-3";

/// Empty if it is no EAGLE drafter.
std::string_view eagle3_packaging(const Json& root, const Keys& keys) {
  const Json& type = member(root, "speculators_model_type");
  const Json& architectures = member(root, "architectures");
  const std::string mark = text_of(lower_case(type.is_null() ? Json(architectures.dump()) : type));
  const auto has = [&](std::string_view part) { return mark.find(part) != std::string::npos; };
  const auto refuse = [](std::string_view what) {
    throw ConfigError(fmt::format("it describes {}, which is not supported; use an EAGLE-3 drafter", what));
  };
  // The authors' own files keep the architecture of a target.
  const bool is_authors = has("\"llamaforcausallm\"") && keys("num_hidden_layers").value == 1;
  if (!has("eagle") && !is_authors) return "";
  if (has("peagle")) refuse("P-EAGLE");
  if (!has("eagle3") && !keys("draft_vocab_size").given()) refuse("EAGLE-1 or EAGLE-2");
  if (has("deepseek") || keys("kv_lora_rank").given()) refuse("a drafter with latent attention (MLA)");
  if (has("gemma") || keys("hidden_activation").given()) refuse("a drafter with Gemma's layers");
  if (!type.is_null()) return kSpeculatorsEagle3;
  if (has("eagle3model")) return kDeepSpecEagle3;
  return is_authors ? "the authors' EAGLE-3" : "SpecForge EAGLE-3";
}

/// Leaves them empty if the config lists none.
void read_eagle3_taps(const Keys& keys, const Keys& nested, Model& model) {
  Setting taps = keys({"target_layer_ids", {"eagle_aux_hidden_state_layer_ids", each_minus_one}});
  if (!taps.given()) {
    // Trainers count these in two ways, and both usually begin with the output of layer 1.
    taps = nested("eagle_aux_hidden_state_layer_ids");
    if (taps.value.is_array() && !taps.value.empty() && taps.value[0] != 1) taps.value = each_minus_one(taps.value);
  }
  if (taps.given()) model.taps = taps_in(taps);
}

/// Many files have a leftover sliding_window, so only layer_types counts.
void read_eagle3_windows(const Keys& keys, Model& model) {
  const Setting types = keys("layer_types");
  if (!types.given()) return;
  const auto is_known = [](const Json& type) { return type == "sliding_attention" || type == "full_attention"; };
  if (!types.value.is_array() || types.value.size() != model.layers.size() ||
      !std::all_of(types.value.begin(), types.value.end(), is_known)) {
    types.refuse(fmt::format("full_attention or sliding_attention for each of the {} layers", model.layers.size()));
  }
  for (std::size_t layer = 0; layer < model.layers.size(); ++layer) {
    if (types.value[layer] == "sliding_attention")
      model.layers[layer].sliding_window = keys("sliding_window").integer();
  }
}

void read_eagle3_norms(const Keys& keys, Config& config) {
  Model& model = config.model;
  const bool whole = keys("norm_before_fc").flag();
  const bool each_tap = keys("fc_norm").flag();
  if (whole && each_tap) keys("fc_norm").refuse("false beside norm_before_fc, since both together are not supported");
  if (whole || each_tap) model.row_norm = whole ? RowNorm::whole : RowNorm::each_tap;
  model.norm_before_residual = keys("norm_before_residual").flag(config.packaging.name == kSpeculatorsEagle3);
  model.feeds_back_normed = keys("norm_output").flag();
}

}  // namespace

std::optional<Config> read_eagle3(const Json& root) {
  const Keys keys({&root, &member(root, "transformer_layer_config")});
  const Keys nested({&member(root, "eagle_config")});
  const Keys flags({&root, &member(root, "eagle_config")});
  Config config;
  config.packaging = {.name = eagle3_packaging(root, keys), .scales_mup_logits = false, .rope_theta = kUsualRopeTheta};
  if (config.packaging.name.empty()) return {};
  refuse_other_maths(keys);
  if (const Setting aux = flags("use_aux_hidden_state"); !aux.flag(true)) aux.refuse("true, as EAGLE-3 has it");
  config.named_target = text_of(member(member(member(root, "speculators_config"), "verifier"), "name_or_path"));
  if (config.named_target.empty()) config.named_target = text_of(member(root, "target_model_name_or_path"));

  Model& model = config.model;
  model.family = Family::eagle3;
  model.window_moves = model.head_norms = false;
  read_basics(keys, model);
  model.draft_vocab_size = keys("draft_vocab_size").integer({2, model.vocab_size, model.vocab_size});
  model.intermediate = keys("intermediate_size").integer();
  const Setting layers = keys("num_hidden_layers");
  model.layers.resize(layers.integer({.highest = kMaxLayers}));
  if (config.packaging.name == kDeepSpecEagle3 && model.layers.size() > 1) layers.refuse("1 in DeepSpec's EAGLE-3");
  read_attention_heads(keys, keys("num_key_value_heads"), keys("head_dim"), model);
  read_rope(keys, config.packaging, model);
  read_eagle3_taps(keys, nested, model);
  read_eagle3_windows(keys, model);
  read_eagle3_norms(flags, config);
  return config;
}

}  // namespace dspark::checkpoint
