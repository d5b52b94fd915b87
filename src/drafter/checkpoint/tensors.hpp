#pragma once

#include <string>
#include <vector>

#include "drafter/checkpoint/config.hpp"
#include "drafter/checkpoint/safetensors.hpp"

namespace dspark::checkpoint {

inline constexpr const char* kEmbedding = "embed_tokens.weight";
inline constexpr const char* kOutputTable = "lm_head.weight";
inline constexpr const char* kConfidenceWeight = "confidence_head.proj.weight";

/// A tensor that a model needs.
struct Needed {
  /// What decides the order of its rows.
  enum class Rows { fixed, head_entries, draft_tokens };

  /// The drafters know it by `name`, whatever the files call it.
  std::string name;
  std::string stored_name;
  Shape shape;
  /// It is multiplied, and not looked up.
  bool is_matrix = false;
  Rows rows = Rows::fixed;
};

std::vector<Needed> needed_tensors(const Config& config);

/// The name of another tensor of the same module as `weight`.
std::string sibling(const std::string& weight, std::string_view ending);

/// A stored tensor's name without the variations that mean nothing. Empty for a tensor that drafting does not use.
std::string usual_name(std::string name);

}  // namespace dspark::checkpoint
