// The defaults keep clients of the first release connecting, whose checkpoints had a window of 128. Such a client asks
// for the rows that it had then, or takes the ready line's spec and needs those rows to hold a whole window.
#include "drafter/checkpoint_sizes.hpp"

#include <algorithm>

#include "protocol/wire.hpp"

namespace dspark {
namespace {

constexpr std::uint32_t kDefaultWindow = 2048;
constexpr std::uint32_t kFirstReleaseWindow = 128;

}  // namespace

Geometry with_checkpoint_sizes(Geometry model, const PartialSpec& given) {
  model.max_slots = given.max_slots.value_or(Geometry{}.max_slots);
  const std::uint64_t most_rows = protocol::kMaxStepBytes / std::max<std::size_t>(model.row_bytes(), 1);
  const std::uint64_t old_window = given.window.value_or(kFirstReleaseWindow);
  const std::uint64_t old_rows = given.max_rows ? *given.max_rows : model.max_slots * old_window;

  if (model.max_slots <= kMaxSlots && old_window <= old_rows && old_rows <= most_rows) {
    const std::uint64_t room = given.max_rows ? old_rows : most_rows;
    model.window = given.window.value_or(static_cast<std::uint32_t>(std::min<std::uint64_t>(kDefaultWindow, room)));
    model.max_rows = given.max_rows.value_or(std::max(model.window, static_cast<std::uint32_t>(old_rows)));
  } else {
    // The first release could not serve this, so it is enough that a decode round of every slot fits.
    model.window = given.window.value_or(kDefaultWindow);
    model.max_rows = given.max_rows.value_or(std::max(Geometry{}.max_rows, model.max_slots * (model.num_spec + 1)));
  }
  model.validate();
  return model;
}

}  // namespace dspark
