#include "drafter/checkpoint/spec.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/setting_error.hpp"
#include "dspark/row_format.hpp"
#include "protocol/spec_fields.hpp"
#include "protocol/wire.hpp"

namespace dspark::checkpoint {
namespace {

constexpr std::size_t kDefaultWindow = 2048;
/// An autoregressive drafter pays a step for each draft, and few after the third are accepted.
constexpr std::size_t kDefaultSteps = 3;
constexpr std::size_t kLongestWindow = 65535;
constexpr std::size_t kBatchRows = 2048;

std::uint32_t default_max_rows(const Geometry& geometry, const PartialSpec& given) {
  const std::size_t slots = geometry.max_slots;
  const std::size_t most_rows = protocol::kMaxStepBytes / std::max<std::size_t>(RowFormat::of(geometry).row_bytes(), 1);
  // PLI Labs' engine asks for steps that hold a whole window for each of its slots.
  const std::size_t whole_windows = slots <= kMaxSlots ? slots * given.window.value_or(Geometry{}.window) : 0;
  return static_cast<std::uint32_t>(std::max({slots * (geometry.num_spec + 1), std::min(kBatchRows, most_rows),
                                              whole_windows <= most_rows ? whole_windows : 0}));
}

}  // namespace

Spec spec_for(const Model& model, const PartialSpec& given) {
  Spec spec;
  Geometry& geometry = spec.geometry;
  geometry.hidden = static_cast<std::uint32_t>(model.hidden);
  geometry.taps = model.taps;
  geometry.vocab_size = static_cast<std::uint32_t>(model.vocab_size);
  geometry.noise_token = static_cast<std::uint32_t>(model.mask_token);
  geometry.reads_tokens = model.is_autoregressive();
  geometry.num_spec = given.num_spec.value_or(
      static_cast<std::uint32_t>(model.is_autoregressive() ? kDefaultSteps : model.max_drafts()));
  if (geometry.num_spec > model.max_drafts()) {
    throw SettingError(
        {"num_spec"},
        fmt::format("num_spec {} is above the checkpoint's block_size of {}{}; give at most {}", geometry.num_spec,
                    model.block_size, model.first_row > 0 ? " less its first row" : "", model.max_drafts()));
  }
  // 0 unless every layer slides.
  const std::size_t sliding = std::ranges::min(model.layers, {}, &LayerMask::sliding_window).sliding_window;
  const std::size_t window = sliding > 0 ? std::min(sliding, kLongestWindow) : kDefaultWindow;
  const std::size_t dense = model.dense_positions - std::min<std::size_t>(geometry.num_spec, model.dense_positions - 1);
  geometry.window = given.window.value_or(static_cast<std::uint32_t>(std::min(window, dense)));
  if (geometry.window > dense) {
    throw SettingError({"window"},
                       fmt::format("window {} and the drafts are over index_topk ({}), beyond which this head "
                                   "needs its sparse indexer; give at most {}",
                                   geometry.window, model.dense_positions, dense));
  }
  geometry.max_slots = given.max_slots.value_or(geometry.max_slots);
  geometry.max_rows = given.max_rows.value_or(default_max_rows(geometry, given));
  geometry.validate();
  spec.offers_margins = true;
  spec.offers_sampling = model.draft_vocab_size >= kSupportSize;
  return protocol::reconcile(given, spec);
}

Spec spec_for(const Model& model, PartialSpec given, CacheRoom room) {
  // The rest is for the worker's buffers and the drafter's scratch, which are made later.
  const std::size_t positions = room.bytes / 3 * 2 / room.position_bytes;
  const Geometry usual = spec_for(model, given).geometry;
  const std::size_t decoding_slots = given.max_rows ? *given.max_rows / (usual.num_spec + 1) : SIZE_MAX;
  const std::size_t slots =
      std::clamp<std::size_t>(std::min(positions / usual.window, decoding_slots), 1, kMaxExtendedSlots);
  given.max_slots = given.max_slots.value_or(static_cast<std::uint32_t>(slots));
  Spec spec = spec_for(model, given);
  if (!given.window) {
    const std::size_t fitting = std::max<std::size_t>(positions / *given.max_slots, Geometry{}.window);
    spec.geometry.window = static_cast<std::uint32_t>(std::min<std::size_t>(usual.window, fitting));
  }
  return spec;
}

}  // namespace dspark::checkpoint
