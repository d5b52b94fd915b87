#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "drafter/checkpoint/model.hpp"
#include "drafter/checkpoint/packaging.hpp"

namespace dspark::checkpoint {

/// What a checkpoint's config.json says: the model, and how its tensors are stored.
struct Config {
  Packaging packaging;
  Model model;
  /// RoPE pairs entries 2i and 2i + 1 of a head, where the model pairs i and i + head_dim / 2.
  bool interleaved_heads = false;
  /// There is no projection for values, which use that of the keys.
  bool values_use_key_weights = false;
  bool embedding_scale_given = false;
  /// A hub id, a path on the trainer's machine, or empty.
  std::string named_target;
  /// The last tap is the target's output after its final norm, and so is numbered by the target's depth.
  bool taps_final_norm = false;
  /// What the target calls the tables that it lends, where the config says.
  std::string target_embedding_name;
  std::string target_output_name;
  /// If the drafter lies inside its target's checkpoint: what the usual names of its tensors begin with.
  std::string prefix;
  /// That target's embedding is its output table too, unless it has one.
  bool ties_tables = false;

  [[nodiscard]] bool is_built_in() const { return !prefix.empty(); }
  /// What the names of the first layer's tensors begin with.
  [[nodiscard]] std::string first_layer() const {
    if (model.family == Family::multi_stream) return prefix + "0.";
    return prefix.starts_with("layers.") ? prefix : prefix + "layers.0.";
  }
};

/// Looks up what a config leaves to its target's. Null if that lacks it too, or if no target is known.
using TargetSetting = std::function<Json(const Config& so_far, const char* key)>;

/// Throws ConfigError, naming the key, for whatever the drafters would not compute as the checkpoint means it.
/// The taps are empty if they follow from the depth of the target.
Config parse_config(
    std::string_view text, const TargetSetting& of_target = [](const Config&, const char*) { return Json(); });

}  // namespace dspark::checkpoint
