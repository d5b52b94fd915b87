#include "drafter/checkpoint/packaging.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "dspark/error.hpp"

namespace dspark::checkpoint {
namespace {

constexpr Packaging z_lab(std::string_view name, bool has_selector) {
  return {.name = name,
          .first_row_predicts = false,
          .block_size = 16,
          .spreads_taps = true,
          .last_tap_is_normed = true,
          .has_selector = has_selector,
          .scales_gemma_embedding = true};
}

constexpr Packaging speculators(std::string_view name, bool has_selector) {
  return {.name = name,
          .first_row_predicts = false,
          .window_moves = false,
          .sliding_is_causal = !has_selector,
          .has_selector = has_selector,
          .scales_mup_logits = false};
}

constexpr Packaging kMuseGlimmer = {.name = "Muse Glimmer DFlash",
                                    .first_row_predicts = false,
                                    .block_size = 16,
                                    .last_tap_is_normed = true,
                                    .slides_inclusively = true,
                                    .sliding_is_causal = false};

/// A config has the mark if the key's value holds this part, in any case.
struct Mark {
  std::string_view key;
  std::string_view part;
  Packaging packaging;
};

/// Vendors put their own names around a network's, and publishers share names, so the first mark that fits decides.
/// A network that only shares a name is then refused for its keys or its tensors.
constexpr std::array kMarkKeys = {"speculators_model_type", "projector_type", "architectures"};
constexpr auto kMarks = std::to_array<Mark>({
    {"speculators_model_type", "dspark", speculators("speculators DSpark", false)},
    {"speculators_model_type", "dflash2", speculators("speculators DFlash 2", true)},
    {"speculators_model_type", "dflash", speculators("speculators DFlash", false)},
    {"architectures", "gemma4dspark", {.name = "DeepSpec Gemma 4", .has_gemma_layers = true}},
    {"projector_type", "dspark", {.name = "SpecForge DSpark", .spreads_taps = true}},
    {"architectures", "lfm2dspark", {.name = "Liquid DSpark"}},
    {"architectures", "dspark", {.name = "DeepSpec"}},
    {"architectures", "museglimmerassistant", kMuseGlimmer},
    {"architectures", "dflash2", z_lab("z-lab DFlash 2", true)},
    {"architectures", "dflash", z_lab("z-lab DFlash", false)},
});

/// Each of these changes the maths in a way that is not implemented, unless it is false or 0.
constexpr std::array kOtherMathsKeys = {"attention_sink_bias",  "use_gemma_norm",      "enable_qwen35_gated_q_proj",
                                        "log_snr_conditioning", "use_double_wide_mlp", "hidden_size_per_layer_input",
                                        "enable_moe_block"};

std::string in_lower_case(const Json& mark) {
  std::string text = mark.dump();
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

/// Empty if the mark names none.
std::string_view name_other_network(const std::string& mark, const Keys& keys) {
  const auto has = [&](std::string_view part) { return mark.find(part) != std::string::npos; };
  if (has("mtp") || has("nextn")) return "an MTP head apart from its model";
  if (has("deepseekv4") || keys("hc_mult").given()) return "DeepSeek-V4's network under another model_type";
  if (has("dspark") || has("dflash") || has("museglimmerassistant")) return "";
  if (has("forcausallm") || has("forconditionalgeneration")) return "a target model with no MTP head that is supported";
  return "another network";
}

}  // namespace

void refuse_other_maths(const Keys& keys) {
  constexpr std::string_view kWhy = "absent, since it changes the maths in a way that is not supported";
  for (const char* key : kOtherMathsKeys) {
    if (const Setting setting = keys(key); setting.given() && setting.value != false && setting.value != 0) {
      setting.refuse(kWhy);
    }
  }
  for (const char* key : {"attention_value_scale", "logit_scale"}) {
    if (const Setting setting = keys(key); setting.given() && setting.value != 1) setting.refuse(kWhy);
  }
  if (keys("quantization_config").given()) {
    throw ConfigError("quantization_config marks a quantised checkpoint; use the original in bfloat16");
  }
  if (const Setting width = keys("target_hidden_size"); width.given() && width.value != keys("hidden_size").value) {
    width.refuse("the drafter's own hidden_size; two widths are not supported");
  }
}

Packaging recognise(const Json& root, const Keys& keys) {
  const auto value_of = [&](std::string_view key) {
    // A nested object may have kept its target's architectures.
    return key == "architectures" ? member(root, "architectures") : keys(key.data()).value;
  };
  const auto first = std::ranges::find_if(kMarkKeys, [&](const char* key) { return !value_of(key).is_null(); });
  if (first != kMarkKeys.end()) {
    if (const auto other = name_other_network(in_lower_case(value_of(*first)), keys); !other.empty()) {
      throw ConfigError(fmt::format("{} is {}, which is {}; use a DSpark, DFlash or EAGLE-3 drafter", *first,
                                    value_of(*first).dump(), other));
    }
  }
  for (const Mark& mark : kMarks) {
    if (in_lower_case(value_of(mark.key)).find(mark.part) == std::string::npos) continue;
    refuse_other_maths(keys);
    return mark.packaging;
  }
  throw ConfigError("architectures names no DSpark or DFlash drafter");
}

}  // namespace dspark::checkpoint
