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

struct Mark {
  std::string_view key;
  std::string_view value;
  Packaging packaging;
};

/// Publishers share the names of architectures, so the first of `kMarkKeys` that a config has decides.
constexpr std::array kMarkKeys = {"speculators_model_type", "projector_type", "architectures"};
constexpr std::array<Mark, 9> kMarks = {{
    {"speculators_model_type", "dspark", speculators("speculators DSpark", false)},
    {"speculators_model_type", "dflash", speculators("speculators DFlash", false)},
    {"speculators_model_type", "dflash2", speculators("speculators DFlash 2", true)},
    {"projector_type", "dspark", {.name = "SpecForge DSpark", .spreads_taps = true}},
    {"architectures", "Qwen3DSparkModel", {.name = "DeepSpec"}},
    {"architectures", "Gemma4DSparkModel", {.name = "DeepSpec Gemma 4", .has_gemma_layers = true}},
    {"architectures", "Lfm2DSparkDraftModel", {.name = "Liquid DSpark"}},
    {"architectures", "DFlashDraftModel", z_lab("z-lab DFlash", false)},
    {"architectures", "DFlash2DraftModel", z_lab("z-lab DFlash 2", true)},
}};

/// Each of these changes the maths in a way that is not implemented, unless it is false or 0.
constexpr std::array kOtherMathsKeys = {"attention_sink_bias",  "use_gemma_norm",      "enable_qwen35_gated_q_proj",
                                        "log_snr_conditioning", "use_double_wide_mlp", "hidden_size_per_layer_input",
                                        "enable_moe_block"};

std::string_view name_other_network(std::string mark, const Keys& keys) {
  std::ranges::transform(mark, mark.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const auto has = [&](std::string_view part) { return mark.find(part) != std::string::npos; };
  // EAGLE's own files keep their target's architecture.
  if (has("eagle") || (has("forcausallm") && keys("draft_vocab_size").given())) return "an EAGLE or EAGLE-3 drafter";
  if (has("mtp") || has("nextn")) return "a multi-token prediction (MTP) head";
  if (has("deepseekv4") || mark == "dsparkdraftmodel") return "DeepSeek-V4 or its own drafter";
  if (has("forcausallm") || has("forconditionalgeneration")) return "a target model, not a drafter";
  return "another network";
}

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

}  // namespace

Packaging recognise(const Json& root, const Keys& keys) {
  for (const std::string_view key : kMarkKeys) {
    // A nested object may have kept its target's architectures.
    const Json found = key == "architectures" ? member(root, "architectures") : keys(key.data()).value;
    if (found.is_null()) continue;
    const std::string value = text_of(found.is_array() && found.size() == 1 ? found.front() : found);
    for (const Mark& mark : kMarks) {
      if (mark.key != key || mark.value != value) continue;
      if (value == "DFlashDraftModel" && keys({"markov_rank", "dspark_markov_rank"}).value > 0) {
        throw ConfigError("a DFlashDraftModel with a markov_rank is a fork whose layout is not known");
      }
      refuse_other_maths(keys);
      return mark.packaging;
    }
    throw ConfigError(fmt::format("{} is {}, which is {}; use a DSpark or DFlash drafter", key, found.dump(),
                                  name_other_network(value, keys)));
  }
  throw ConfigError("architectures is missing, so this is no DSpark or DFlash drafter");
}

}  // namespace dspark::checkpoint
