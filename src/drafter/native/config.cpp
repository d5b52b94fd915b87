#include "drafter/native/config.hpp"

#include <algorithm>
#include <cctype>
#include <cfloat>
#include <optional>
#include <string>

#include "drafter/native/json.hpp"

namespace dspark::native {
namespace {

constexpr const char* kArchitecture = "Qwen3DSparkModel";
/// These keep every product of sizes far from overflow.
constexpr std::size_t kMaxSize = 1U << 24;
constexpr std::size_t kMaxLayers = 256;
constexpr std::size_t kMaxBlockSize = 1024;

[[noreturn]] void refuse(const Json& object, const char* key, std::string_view expected) {
  const std::string found = object.contains(key) ? member(object, key).dump() : "missing";
  throw ConfigError(fmt::format("{} is {}, but must be {}", key, found, expected));
}

struct Bounds {
  std::size_t lowest = 1;
  std::size_t highest = kMaxSize;
  std::optional<std::size_t> if_absent = std::nullopt;
};

std::size_t integer(const Json& object, const char* key, const Bounds& bounds = {}) {
  const Json& value = member(object, key);
  std::optional<std::size_t> number = value.is_null() ? bounds.if_absent : std::nullopt;
  if (value.is_number_unsigned()) number = value.get<std::size_t>();
  if (!number || *number < bounds.lowest || *number > bounds.highest) {
    refuse(object, key, fmt::format("an integer from {} to {}", bounds.lowest, bounds.highest));
  }
  return *number;
}

float positive(const Json& object, const char* key) {
  const Json& value = member(object, key);
  const double number = value.is_number() ? value.get<double>() : 0;
  if (number < FLT_MIN || number > FLT_MAX) refuse(object, key, "a positive number");
  return static_cast<float>(number);
}

bool flag(const Json& object, const char* key) {
  const Json& value = member(object, key);
  if (!value.is_null() && !value.is_boolean()) refuse(object, key, "true or false");
  return value.is_boolean() && value.get<bool>();
}

/// For a key that may be absent and has one value that this drafter implements.
void require_if_present(const Json& object, const char* key, const Json& only, std::string_view advice = "") {
  if (object.contains(key) && member(object, key) != only) refuse(object, key, only.dump().append(advice));
}

void check_format(const Json& root) {
  // These formats have tensors of the same names and mean something else by them.
  if (root.contains("speculators_model_type") || root.contains("speculators_config")) {
    throw ConfigError("speculators_model_type marks the speculators format; only DeepSpec's format is supported");
  }
  if (member(root, "architectures") != Json::array({kArchitecture})) {
    refuse(root, "architectures", fmt::format(R"(["{}"]; no other drafter family is supported)", kArchitecture));
  }
  if (root.contains("dflash_config")) {
    throw ConfigError("dflash_config marks the original DFlash format; only DeepSpec's format is supported");
  }
  require_if_present(root, "hidden_act", "silu");
  require_if_present(root, "rope_scaling", nullptr);
  require_if_present(root, "rope_is_neox_style", true);
  require_if_present(root, "sample_from_anchor", true);
}

void check_attention(const Json& root, const Config& config) {
  if (config.query_heads % config.key_heads != 0) {
    refuse(root, "num_key_value_heads", fmt::format("a divisor of num_attention_heads ({})", config.query_heads));
  }
  if (config.head_dim % 2 != 0) refuse({{"head_dim", config.head_dim}}, "head_dim", "even, since RoPE turns pairs");
  const Json& layer_types = member(root, "layer_types");
  if (layer_types.is_null()) {
    if (flag(root, "use_sliding_window")) refuse(root, "use_sliding_window", "false");
  } else if (layer_types != Json(config.layers, "full_attention")) {
    refuse(root, "layer_types", fmt::format(R"("full_attention" for each of the {} num_hidden_layers)", config.layers));
  }
}

float rope_theta(const Json& root) {
  const Json& rope = member(root, "rope_parameters");
  if (!rope.is_null() && (!rope.is_object() || std::any_of(rope.begin(), rope.end(), std::mem_fn(&Json::is_object)))) {
    refuse(root, "rope_parameters", "one object for all layers");
  }
  for (const char* key : {"rope_type", "type"}) {
    require_if_present(rope, key, "default", "; no other kind of RoPE is supported");
  }
  return positive(rope.contains("rope_theta") ? rope : root, "rope_theta");
}

std::vector<std::int32_t> taps(const Json& root) {
  const auto depth = static_cast<double>(integer(root, "num_target_layers", {.if_absent = kMaxSize}));
  const Json& ids = member(root, "target_layer_ids");
  if (!ids.is_array() || ids.empty() || !std::all_of(ids.begin(), ids.end(), std::mem_fn(&Json::is_number_integer))) {
    refuse(root, "target_layer_ids", "a list of layer numbers");
  }
  std::vector<std::int32_t> layers;
  for (const Json& id : ids) {
    // As a double, because no integer type holds both ends of JSON's range.
    const auto layer = id.get<double>();
    if (layer < (layers.empty() ? -1 : layers.back() + 1) || layer >= depth) {
      refuse(root, "target_layer_ids", "strictly increasing, from -1 up and below num_target_layers");
    }
    layers.push_back(static_cast<std::int32_t>(layer));
  }
  return layers;
}

MarkovKind markov_kind(const Json& root) {
  const Json& value = member(root, "markov_head_type");
  std::string kind = value.is_string() ? value.get<std::string>() : "";
  for (char& letter : kind) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (kind == "vanilla") return MarkovKind::vanilla;
  if (kind == "gated") return MarkovKind::gated;
  if (kind == "rnn") return MarkovKind::rnn;
  refuse(root, "markov_head_type", "one of vanilla, gated, rnn");
}

}  // namespace

Config parse_config(std::string_view text) {
  const Json root = parse_object(text, "it");
  check_format(root);
  Config config;
  config.hidden = integer(root, "hidden_size");
  config.intermediate = integer(root, "intermediate_size");
  config.layers = integer(root, "num_hidden_layers", {.highest = kMaxLayers});
  config.query_heads = integer(root, "num_attention_heads");
  config.key_heads = integer(root, "num_key_value_heads");
  config.head_dim = integer(root, "head_dim", {.if_absent = config.hidden / config.query_heads});
  config.vocab_size = integer(root, "vocab_size", {.lowest = 2});
  config.block_size = integer(root, "block_size", {.highest = kMaxBlockSize});
  config.mask_token = integer(root, "mask_token_id", {.lowest = 0, .highest = config.vocab_size - 1});
  config.taps = taps(root);
  config.norm_epsilon = positive(root, "rms_norm_eps");
  config.rope_theta = rope_theta(root);
  config.attention_bias = flag(root, "attention_bias");
  config.markov_rank = integer(root, "markov_rank", {.lowest = 0, .if_absent = 0});
  if (config.markov_rank > 0) config.markov = markov_kind(root);
  config.confidence_head = flag(root, "enable_confidence_head");
  config.confidence_reads_markov = flag(root, "confidence_head_with_markov");
  check_attention(root, config);
  return config;
}

}  // namespace dspark::native
