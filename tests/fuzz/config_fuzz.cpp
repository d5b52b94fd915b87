// Whatever a config.json holds, the reader refuses it or gives a model that the drafters can index safely.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "drafter/checkpoint/tensors.hpp"
#include "dspark/error.hpp"
#include "fuzz.hpp"

namespace {

using dspark::checkpoint::Family;

void check(const dspark::checkpoint::Config& config) {
  const dspark::checkpoint::Model& model = config.model;
  REQUIRE(model.first_row < model.block_size && model.mask_token < model.vocab_size);
  REQUIRE(model.draft_vocab_size <= model.vocab_size && model.selector_candidates <= model.draft_vocab_size);
  REQUIRE((model.selector_rank == 0) == (model.selector_candidates == 0));
  REQUIRE(model.query_heads % model.key_heads == 0 && model.rotary_dim % 2 == 0 &&
          model.hidden % model.conv_group == 0);
  REQUIRE(model.rope_scales.empty() || model.rope_scales.size() == model.rotary_dim / 2);
  REQUIRE(std::ranges::all_of(model.rope_scales, [](float scale) { return std::isfinite(scale); }));
  REQUIRE(std::isfinite(model.rope_amplitude) && model.rotary_dim <= model.head_dim);
  REQUIRE((!model.taps.empty() || model.family == Family::eagle3) && std::ranges::is_sorted(model.taps));
  for (const auto& layer : model.layers) {
    REQUIRE(layer.sliding_window == 0 || layer.sliding_window >= model.block_size || !model.window_moves);
  }
  if (model.taps.empty()) return;
  for (const auto& tensor : needed_tensors(config)) REQUIRE(std::ranges::count(tensor.shape, 0U) == 0);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    check(dspark::checkpoint::parse_config({reinterpret_cast<const char*>(data), size}));
  } catch (const dspark::ConfigError& refusal) {
    REQUIRE(*refusal.what() != '\0');
  }
  return 0;
}
