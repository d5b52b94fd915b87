#pragma once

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
};

/// Throws ConfigError, naming the key, for whatever the drafters would not compute as the checkpoint means it.
Config parse_config(std::string_view text);

}  // namespace dspark::checkpoint
