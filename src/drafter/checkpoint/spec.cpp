#include "drafter/checkpoint/spec.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/setting_error.hpp"
#include "protocol/spec_fields.hpp"
#include "protocol/wire.hpp"

namespace dspark::checkpoint {
namespace {

constexpr std::size_t kDefaultWindow = 2048;
constexpr std::size_t kLongestWindow = 65535;
constexpr std::uint32_t kFirstReleaseWindow = 128;

/// The defaults keep clients of the first release connecting, whose checkpoints had a window of 128. Such a client asks
/// for the rows that it had then, or takes the ready line's spec and needs those rows to hold a whole window.
Geometry with_sizes(Geometry model, std::uint32_t default_window, const PartialSpec& given) {
  model.max_slots = given.max_slots.value_or(Geometry{}.max_slots);
  const std::uint64_t most_rows = protocol::kMaxStepBytes / std::max<std::size_t>(model.row_bytes(), 1);
  const std::uint64_t old_window = given.window.value_or(kFirstReleaseWindow);
  const std::uint64_t old_rows = given.max_rows ? *given.max_rows : model.max_slots * old_window;

  if (model.max_slots <= kMaxSlots && old_window <= old_rows && old_rows <= most_rows) {
    const std::uint64_t room = given.max_rows ? old_rows : most_rows;
    model.window = given.window.value_or(static_cast<std::uint32_t>(std::min<std::uint64_t>(default_window, room)));
    model.max_rows = given.max_rows.value_or(std::max(model.window, static_cast<std::uint32_t>(old_rows)));
  } else {
    // The first release could not serve this, so it is enough that a decode round of every slot fits.
    model.window = given.window.value_or(default_window);
    model.max_rows = given.max_rows.value_or(std::max(Geometry{}.max_rows, model.max_slots * (model.num_spec + 1)));
  }
  model.validate();
  return model;
}

}  // namespace

Spec spec_for(const Model& model, const PartialSpec& given) {
  Spec spec;
  Geometry& geometry = spec.geometry;
  geometry.hidden = static_cast<std::uint32_t>(model.hidden);
  geometry.taps = model.taps;
  geometry.vocab_size = static_cast<std::uint32_t>(model.vocab_size);
  geometry.noise_token = static_cast<std::uint32_t>(model.mask_token);
  geometry.num_spec = given.num_spec.value_or(static_cast<std::uint32_t>(model.max_drafts()));
  if (geometry.num_spec > model.max_drafts()) {
    throw SettingError(
        {"num_spec"},
        fmt::format("num_spec {} is above the checkpoint's block_size of {}{}; give at most {}", geometry.num_spec,
                    model.block_size, model.first_row > 0 ? " less its first row" : "", model.max_drafts()));
  }
  // 0 unless every layer slides.
  const std::size_t sliding = std::ranges::min(model.layers, {}, &LayerMask::sliding_window).sliding_window;
  const std::size_t window = sliding > 0 ? std::min(sliding, kLongestWindow) : kDefaultWindow;
  geometry = with_sizes(geometry, static_cast<std::uint32_t>(window), given);
  spec.offers_margins = true;
  spec.offers_sampling = model.draft_vocab_size >= kSupportSize;
  return protocol::reconcile(given, spec);
}

}  // namespace dspark::checkpoint
