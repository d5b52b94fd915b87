#include "drafter/checkpoint/stored.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "drafter/checkpoint/families.hpp"
#include "drafter/checkpoint/tensors.hpp"
#include "dspark/error.hpp"

namespace dspark::checkpoint {
namespace {

void put(const std::string& name, const Located& place, Stored& stored) {
  if (name == "mask_hidden") place.file->refuse("tensor mask_hidden belongs to P-EAGLE, which is not supported");
  if (const std::string usual = usual_name(name); !usual.empty() && !stored.emplace(usual, place).second) {
    place.file->refuse(fmt::format("tensor {} is there under two names", usual));
  }
}

/// Lists the experts in a tensor of [experts, rows, columns] one by one, as other files store them.
void unstack(const std::string& name, std::initializer_list<const char*> parts, const Config& config, Stored& stored) {
  const std::string prefix = config.first_layer() + "mlp.experts.";
  const auto found = stored.extract(prefix + name);
  if (found.empty()) return;
  auto [file, slice] = found.mapped();
  const std::size_t count = config.model.experts.count;
  if (slice.shape.size() != 3 || slice.shape[0] != count || count == 0 || slice.shape[1] % parts.size() != 0) {
    file->refuse(
        fmt::format("tensor {} is not a stack of the {} experts that {} calls for", found.key(), count, kConfigFile));
  }
  slice.shape = {slice.shape[1] / parts.size(), slice.shape[2]};
  slice.bytes /= count * parts.size();
  for (std::size_t expert = 0; expert < count; ++expert) {
    for (const char* part : parts) {
      put(fmt::format("{}{}.{}.weight", prefix, expert, part), {file, slice}, stored);
      slice.offset += slice.bytes;
    }
  }
}

Stored built_in_tensors(Folder& folder, const Config& config) {
  const std::vector<std::string> names = folder.tensor_names();
  const auto has_any = [&](const std::string& prefix) {
    return std::ranges::any_of(names, [&](const std::string& name) { return usual_name(name).starts_with(prefix); });
  };
  const Model& model = config.model;
  if (!has_any(config.prefix)) {
    throw ConfigError(fmt::format("{} has no tensors {}*, so it was saved without its {} drafter; use the original",
                                  folder.name(), config.prefix, config.packaging.name));
  }
  if (model.family == Family::mtp &&
      (has_any("mtp.layers.1.") || has_any(fmt::format("layers.{}.", model.taps[0] + 1)))) {
    throw ConfigError(fmt::format("{} has several MTP layers, and only one is supported", folder.name()));
  }

  Stored stored;
  for (const std::string& name : names) {
    if (usual_name(name).starts_with(config.prefix)) put(name, folder.tensor(name), stored);
  }
  unstack("gate_up_proj", {"gate_proj", "up_proj"}, config, stored);
  unstack("down_proj", {"down_proj"}, config, stored);

  const auto table = [&](std::initializer_list<std::string_view> spellings) {
    const auto found = std::ranges::find_first_of(names, spellings);
    if (found != names.end()) return folder.tensor(*found);
    throw ConfigError(fmt::format("{}: missing tensor {}", folder.name(), *spellings.begin()));
  };
  stored[kEmbedding] = table({"model.embed_tokens.weight", "model.language_model.embed_tokens.weight", "embed.weight"});
  // A config may say that they are tied in one place and not in another, so a table that is there counts.
  const bool is_tied = config.ties_tables && std::ranges::count(names, kOutputTable) == 0;
  stored[kOutputTable] = is_tied ? stored[kEmbedding] : table({kOutputTable, "head.weight"});
  return stored;
}

}  // namespace

Stored drafters_tensors(Folder& folder, const Config& config) {
  if (config.is_built_in()) return built_in_tensors(folder, config);
  Stored stored;
  for (const auto& [name, place] : folder.all_tensors()) put(name, place, stored);
  if (config.model.family == Family::eagle3 && !stored.contains("layers.0.hidden_norm.weight")) {
    throw ConfigError(
        fmt::format("{} has no hidden_norm, so it is EAGLE-1 or EAGLE-2; use an EAGLE-3 drafter", folder.name()));
  }
  return stored;
}

void complete_from(const Stored& stored, Config& config) {
  Model& model = config.model;
  if (model.is_autoregressive()) {
    const std::string attention = config.first_layer() + "self_attn.";
    model.attention_bias = stored.contains(attention + "q_proj.bias");
    model.output_bias = stored.contains(attention + "o_proj.bias");
    model.head_norms = stored.contains(attention + "q_norm.weight");
    return;
  }

  std::string heads;
  if (model.family == Family::multi_stream) {
    std::size_t stages = 1;
    while (stages < kMaxLayers && stored.contains(fmt::format("{}{}.attn_norm.weight", config.prefix, stages)))
      ++stages;
    model.layers.assign(stages, LayerMask(model.layers.front()));
    heads = fmt::format("{}{}.", config.prefix, stages - 1);
  }
  const auto confidence = stored.find(heads + kConfidenceWeight);
  model.confidence_head = confidence != stored.end();
  model.confidence_reads_markov = model.confidence_head && confidence->second.stored.shape != Shape{1, model.hidden};
}

}  // namespace dspark::checkpoint
