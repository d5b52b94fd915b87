#include "drafter/checkpoint/lender.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/setting_error.hpp"
#include "drafter/checkpoint/tensors.hpp"

namespace dspark::checkpoint {
namespace {

/// The shortest name that has the usual ending, or else one of the other names that some families use.
std::string name_of(const std::vector<std::string>& names, const std::string& usual,
                    std::initializer_list<std::string_view> others) {
  std::string shortest;
  for (const std::string& name : names) {
    if (("." + name).ends_with("." + usual) && (shortest.empty() || name.size() < shortest.size())) shortest = name;
  }
  const auto other = std::ranges::find_first_of(names, others);
  return shortest.empty() && other != names.end() ? *other : shortest;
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

std::string Lender::find(const std::string& table) {
  const std::vector<std::string> names = folder_.tensor_names();
  std::string embedding =
      name_of(names, kEmbedding, {"backbone.embeddings.weight", "tok_embeddings.weight", "llm.embed.weight"});
  const Json& tied = setting("tie_word_embeddings");
  if (table == kEmbedding || tied == true) return embedding;

  std::string output = name_of(names, kOutputTable, {"output.weight", "llm.unembed.weight"});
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
  if (depth.is_number() && depth <= model.taps.back()) {
    refuse(fmt::format("has {} layers, and the drafter reads layer {}", depth.dump(), model.taps.back()));
  }
  const std::string name = find(table);
  if (name.empty()) refuse("has no " + table);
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
