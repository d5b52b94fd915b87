#pragma once

#include <optional>
#include <string_view>

#include "drafter/checkpoint/keys.hpp"

namespace dspark::checkpoint {

inline constexpr double kUsualRopeTheta = 10000;

/// What a publisher's files mean where their keys are silent.
struct Packaging {
  std::string_view name;
  bool first_row_predicts = true;
  /// 0 if the key is required.
  std::size_t block_size = 0;
  /// Without a list of taps, they are spread over the target's depth.
  bool spreads_taps = false;
  /// Its trainer read transformers' `hidden_states`, the last of which has been through the target's final norm.
  bool last_tap_is_normed = false;
  /// Every layer slides unless `layer_types` says otherwise, and sees as far as `sliding_window` positions away.
  bool slides_inclusively = false;
  bool window_moves = true;
  bool sliding_is_causal = true;
  bool has_selector = false;
  bool has_gemma_layers = false;
  /// Whether it was trained on the target's tables as the target applies them, and not as they are stored.
  bool scales_gemma_embedding = false;
  bool scales_mup_logits = true;
  std::optional<double> rope_theta = std::nullopt;
  double rotary_share = 1;
};

/// Throws ConfigError if a key changes the maths in a way that is not implemented.
void refuse_other_maths(const Keys& keys);

/// For a block drafter. Throws ConfigError, saying what it is, for any other network.
Packaging recognise(const Json& root, const Keys& keys);

}  // namespace dspark::checkpoint
