// The configs of the families other than plain block drafters, and the parts of a config that all families share.
#pragma once

#include <optional>

#include "drafter/checkpoint/config.hpp"

namespace dspark::checkpoint {

inline constexpr std::size_t kMaxLayers = 256;
inline constexpr std::size_t kMaxHeadDim = 4096;
inline constexpr std::size_t kMaxBlockSize = 1024;

/// Each gives nothing if the config is of another family, and throws ConfigError if it is a variant that is refused.
std::optional<Config> read_eagle3(const Json& root);
std::optional<Config> read_mtp(const Json& root);
std::optional<Config> read_deepseek_v4(const Json& root);

/// For ids that name a layer's input, where a tap names its output.
Json each_minus_one(const Json& value);
Json lower_case(const Json& value);
std::vector<std::int32_t> taps_in(const Setting& taps);

/// The heads of grouped attention and its score scale. It needs `hidden`.
void read_attention_heads(const Keys& keys, const Setting& key_heads, const Setting& head_dim, Model& model);
/// The widths of a state and of the vocabulary, the norms' epsilon, and that the activation is SiLU.
void read_basics(const Keys& keys, Model& model);

}  // namespace dspark::checkpoint
