#include "drafter/checkpoint/lender.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "base/setting_error.hpp"
#include "drafter/checkpoint/tensors.hpp"

namespace dspark::checkpoint {
namespace {

/// How the tables' names end in various families, the surest first.
constexpr std::array kEmbeddingNames = {
    "embed_tokens", "backbone.embeddings", "tok_embeddings", "llm.embed", "word_embeddings", "wte", "embed_in",
    "embed",        "embeddings",          "embedding"};
constexpr std::array kOutputNames = {"output", "unembed", "head", "embed_out", "output_layer"};

/// The shortest name that ends in the first of `modules` that any does. Empty if there is none.
std::string name_of(const std::vector<std::string>& names, std::span<const char* const> modules) {
  std::string shortest;
  for (const char* module : modules) {
    const std::string ending = fmt::format(".{}.weight", module);
    for (const std::string& name : names) {
      if (("." + name).ends_with(ending) && (shortest.empty() || name.size() < shortest.size())) shortest = name;
    }
    if (!shortest.empty()) break;
  }
  return shortest;
}

/// Layers and vision towers have parts called `output` or `head` too, so only those on the embedding's path count.
std::vector<std::string> beside(const std::string& embedding, std::vector<std::string> names) {
  std::erase_if(names, [&](const std::string& name) {
    const std::string module = name.substr(0, name.rfind('.'));
    return !embedding.starts_with(module.substr(0, module.rfind('.') + 1));
  });
  return names;
}

}  // namespace

Lender::Lender(const std::string& source, Download download) : folder_(source, std::move(download)) {
  const std::string text = folder_.config().text(kMaxConfigBytes);
  config_ = folder_.config().blaming([&] { return parse_object(text, "it"); });
}

const Json& Lender::setting(const char* key) const {
  const Json& top = member(config_, key);
  return top.is_null() ? member(member(config_, "text_config"), key) : top;
}

std::string Lender::find(const std::string& table, const Config& drafter) {
  const std::vector<std::string> names = folder_.tensor_names();
  const std::string& given = table == kEmbedding ? drafter.target_embedding_name : drafter.target_output_name;
  if (!given.empty()) return std::ranges::count(names, given) > 0 ? given : "";
  if (table == kEmbedding) return name_of(names, kEmbeddingNames);

  std::string embedding = find(kEmbedding, drafter);
  const Json& tied = setting("tie_word_embeddings");
  if (tied == true) return embedding;
  std::string output = name_of(names, std::array{"lm_head"});
  if (output.empty()) output = name_of(beside(embedding, names), kOutputNames);
  // A family that always ties them may leave the key out. A quantised table has tensors of other names.
  const bool has_any = std::ranges::any_of(names, [](const auto& name) { return name.find("lm_head") != name.npos; });
  const bool may_be_tied = tied.is_null() || member(member(config_, "text_config"), "tie_word_embeddings") == true;
  return output.empty() && may_be_tied && !has_any ? embedding : output;
}

Located Lender::lend(const std::string& table, Config& drafter) {
  Model& model = drafter.model;
  const auto refuse = [this](const std::string& reason) {
    throw SettingError({"target"}, fmt::format("{} {}; give the model that the drafter was trained for, not quantised",
                                               folder_.name(), reason));
  };
  const Json& depth = setting("num_hidden_layers");
  if (depth.is_number() && depth < model.taps.back() + (drafter.taps_final_norm ? 0 : 1)) {
    refuse(fmt::format("has {} layers, and the drafter reads layer {}", depth.dump(), model.taps.back()));
  }
  const std::string name = find(table, drafter);
  if (name.empty()) {
    throw SettingError({"target"},
                       fmt::format("{} has no {}; if it has another name there, give that as target_{}_name "
                                   "in the drafter's {}, and if it is quantised, give the original",
                                   folder_.name(), table, table.substr(0, table.find('.')), kConfigFile));
  }
  Located found = folder_.tensor(name);
  if (found.stored.shape != Shape{model.vocab_size, model.hidden}) {
    refuse(fmt::format("has a {} of shape [{}], and the drafter needs [{}, {}]", table,
                       fmt::join(found.stored.shape, ", "), model.vocab_size, model.hidden));
  }

  if (table == kEmbedding && drafter.packaging.scales_gemma_embedding && !drafter.embedding_scale_given &&
      text_of(setting("model_type")).starts_with("gemma")) {
    model.embedding_scale = std::sqrt(static_cast<float>(model.hidden));
  }
  if (table == kOutputTable && drafter.packaging.scales_mup_logits) {
    const char* key = "logits_mup_width_multiplier";
    const Setting divisor{key, setting(key), setting(key)};
    model.logit_scale /= static_cast<float>(folder_.config().blaming([&] { return divisor.positive(1); }));
  }
  return found;
}

}  // namespace dspark::checkpoint
