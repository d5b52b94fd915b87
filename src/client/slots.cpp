#include "client/slots.hpp"

#include <fmt/format.h>

#include "dspark/error.hpp"
#include "protocol/window.hpp"

namespace dspark::client {
namespace {

using Phase = Slot::Phase;

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> complaint, Args&&... args) {
  if (!holds) throw UsageError(fmt::format(complaint, std::forward<Args>(args)...));
}

}  // namespace

Slots::Slots(const Spec& spec, std::uint32_t first_generation)
    : spec_(spec),
      ring_bytes_(round_up(spec.geometry.window * spec.geometry.row_bytes(), page_bytes())),
      rings_(Mapping::mirrored_rings(spec.geometry.max_slots, ring_bytes_)),
      slots_(spec.geometry.max_slots, Slot{.generation = first_generation - 1}) {}

Slot& Slots::at(std::uint32_t index) {
  require(index < slots_.size(), "there is no slot {}; max_slots is {}", index, slots_.size());
  return slots_[index];
}

Slot& Slots::in_use(std::uint32_t index) {
  require(at(index).phase != Phase::free, "slot {} is free; admit a request to it first", index);
  return slots_[index];
}

Slot& Slots::writable(std::uint32_t index) {
  require(!in_use(index).in_flight, "slot {} has rows in flight; collect the round with poll or wait first", index);
  return slots_[index];
}

void Slots::admit(std::uint32_t index) {
  Slot& slot = at(index);
  require(slot.phase == Phase::free, "slot {} is in use; release its request first", index);
  slot = {.phase = Phase::prefill, .generation = slot.generation + 1, .in_flight = slot.in_flight};
}

MutableBytes Slots::append(std::uint32_t index, std::int64_t first_pos, std::uint32_t row_count) {
  Slot& slot = writable(index);
  const std::uint32_t window = spec_.geometry.window;
  require(row_count >= 1 && row_count <= window, "cannot append {} rows; give 1 to {}, the last of a longer chunk",
          row_count, window);
  require(first_pos >= 0 && first_pos <= std::int64_t{spec_.max_model_len} - row_count,
          "{} rows from position {} do not lie within max_model_len {}", row_count, first_pos, spec_.max_model_len);
  require(slot.phase == Phase::prefill || first_pos <= slot.held.end,
          "slot {} is decoding at position {}, so rows from {} would leave a gap; call resume first", index,
          slot.held.end, first_pos);
  const Range added{first_pos, first_pos + row_count};
  slot.held = protocol::with_rows(slot.held, added, window);
  slot.unsent_from = std::min(slot.unsent_from, first_pos);
  return rows(index, added);
}

Resumption Slots::resume(std::uint32_t index, std::int64_t anchor_pos) {
  Slot& slot = writable(index);
  require(anchor_pos >= 0 && anchor_pos <= spec_.max_model_len, "position {} does not lie within max_model_len {}",
          anchor_pos, spec_.max_model_len);
  if (slot.held.begin < anchor_pos && anchor_pos <= slot.held.end) {
    slot.phase = Phase::decoding;
    slot.held.end = anchor_pos;
    slot.unsent_from = std::min(slot.unsent_from, anchor_pos);
    return {true, anchor_pos};
  }
  slot.phase = Phase::prefill;
  const std::int64_t window_begin = std::max<std::int64_t>(0, anchor_pos - spec_.geometry.window);
  if (slot.held.begin <= window_begin && window_begin < slot.held.end && slot.held.end < anchor_pos) {
    return {false, slot.held.end};
  }
  slot.held = {};
  slot.unsent_from = 0;
  slot.mirrored.reset();
  return {false, window_begin};
}

void Slots::release(std::uint32_t index) { in_use(index).phase = Phase::free; }

void Slots::check(std::span<const Ask> asks, Mode mode) {
  const Geometry& geometry = spec_.geometry;
  require(!asks.empty(), "a round needs at least one ask");
  std::uint32_t seen = 0;
  for (const Ask& ask : asks) {
    const Slot& slot = in_use(ask.slot);
    require(((seen >> ask.slot) & 1U) == 0, "slot {} is asked twice in one round", ask.slot);
    seen |= 1U << ask.slot;
    require(!slot.held.empty(), "slot {} has no rows; append some first", ask.slot);
    require(ask.anchor_token || slot.phase == Phase::prefill,
            "slot {} is decoding, so its ask needs an anchor token; to prefill again, call resume", ask.slot);
    require(static_cast<std::uint32_t>(ask.anchor_token.value_or(0)) < geometry.vocab_size,
            "the anchor token of slot {} is outside the vocabulary of {}", ask.slot, geometry.vocab_size);
    require(ask.wanted <= geometry.num_spec, "{} drafts are wanted, but num_spec is {}", ask.wanted, geometry.num_spec);
    require(!ask.sample || mode == Mode::sampled, "slot {} asks to sample, but the session is greedy", ask.slot);
  }
}

void Slots::mark_all_dirty() {
  for (Slot& slot : slots_) slot.mirrored.reset();
}

MutableBytes Slots::rows(std::uint32_t index, Range range) const {
  const std::size_t row_bytes = spec_.geometry.row_bytes();
  const std::size_t offset = static_cast<std::size_t>(range.begin) * row_bytes % ring_bytes_;
  return rings_.bytes().subspan(2 * ring_bytes_ * index + offset, range.size() * row_bytes);
}

}  // namespace dspark::client
