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

SlotMemory make_rings(const Geometry& geometry, const RowFormat& format) {
  return {geometry.max_slots, geometry.window * format.row_bytes(), SlotMemory::Layout::mirrored};
}

/// The rows from `position` on are about to be replaced.
void cut_at(Slot& slot, std::int64_t position) {
  slot.synced = position > slot.synced.begin ? Range{slot.synced.begin, std::min(slot.synced.end, position)} : Range{};
  slot.sent_until = std::min(slot.sent_until, position);
}

}  // namespace

Slots::Slots(const Spec& spec, std::uint32_t first_generation)
    : spec_(spec),
      format_(RowFormat::of(spec.geometry)),
      rings_(make_rings(spec.geometry, format_)),
      resident_memory_(rings_.resident()),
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
  slot = {.phase = Phase::prefill,
          .generation = slot.generation + 1,
          .in_flight = slot.in_flight,
          .discard_after_round = slot.discard_after_round};
  released_.erase(index);
}

void Slots::check_append(std::uint32_t index, std::int64_t first_pos, std::size_t row_count) {
  const Slot& slot = writable(index);
  require(first_pos >= 0 && first_pos <= std::int64_t{spec_.max_model_len} - static_cast<std::int64_t>(row_count),
          "{} rows from position {} do not lie within max_model_len {}", row_count, first_pos, spec_.max_model_len);
  require(slot.phase == Phase::prefill || first_pos <= slot.held.end || row_count >= spec_.geometry.window,
          "slot {} is decoding at position {}, so rows from {} would leave a gap; call resume first", index,
          slot.held.end, first_pos);
}

MutableBytes Slots::add_rows(std::uint32_t index, Range added) {
  Slot& slot = slots_[index];
  // After a gap, what the worker holds beyond `synced` must not pass for the rows that were left out.
  cut_at(slot, added.begin > slot.held.end ? 0 : added.begin);
  slot.held = protocol::with_rows(slot.held, added, spec_.geometry.window);
  return rows(index, added);
}

MutableBytes Slots::append(std::uint32_t index, std::int64_t first_pos, std::uint32_t row_count) {
  const std::uint32_t window = spec_.geometry.window;
  require(row_count <= window, "cannot append {} rows; give at most {}, the last of a longer chunk", row_count, window);
  check_append(index, first_pos, row_count);
  return row_count == 0 ? MutableBytes{} : add_rows(index, {first_pos, first_pos + row_count});
}

std::size_t Slots::row_count_of(const RowRun& run) const {
  return format_.states_bytes > 0 ? run.rows.size() / format_.states_bytes : run.tokens.size();
}

void Slots::append_batch(std::span<const RowRun> runs) {
  protocol::SlotSet seen;
  for (const RowRun& run : runs) {
    const std::size_t row_count = row_count_of(run);
    require(run.rows.size() == row_count * format_.states_bytes, "slot {} is given {} bytes, but a row has {}",
            run.slot, run.rows.size(), format_.states_bytes);
    require(!format_.has_token || run.tokens.size() == row_count,
            "slot {} is given {} rows and {} tokens; this drafter reads tokens, so give each row's", run.slot,
            row_count, run.tokens.size());
    check_append(run.slot, run.first_pos, row_count);
    require(!seen.contains(run.slot), "slot {} is given rows twice in one call", run.slot);
    seen.insert(run.slot);
  }
  for (const RowRun& run : runs) {
    const auto row_count = static_cast<std::int64_t>(row_count_of(run));
    const std::int64_t kept = std::min<std::int64_t>(row_count, spec_.geometry.window);
    if (kept == 0) continue;
    // The rows that are skipped replace those held too.
    cut_at(slots_[run.slot], run.first_pos);
    const MutableBytes place = add_rows(run.slot, {run.first_pos + row_count - kept, run.first_pos + row_count});
    format_.pack(run.rows.last(kept * format_.states_bytes), run.tokens.last(format_.has_token ? kept : 0), place);
  }
}

Resumption Slots::resume(std::uint32_t index, std::int64_t anchor_pos) {
  Slot& slot = writable(index);
  require(anchor_pos >= 0 && anchor_pos <= spec_.max_model_len, "position {} does not lie within max_model_len {}",
          anchor_pos, spec_.max_model_len);
  if (slot.held.begin < anchor_pos && anchor_pos <= slot.held.end) {
    slot.phase = Phase::decoding;
    slot.held.end = anchor_pos;
    cut_at(slot, anchor_pos);
    return {true, anchor_pos};
  }
  slot.phase = Phase::prefill;
  const std::int64_t window_begin = std::max<std::int64_t>(0, anchor_pos - spec_.geometry.window);
  if (slot.held.begin <= window_begin && window_begin < slot.held.end && slot.held.end < anchor_pos) {
    return {false, slot.held.end};
  }
  slot.held = {};
  cut_at(slot, 0);
  return {false, window_begin};
}

void Slots::release(std::uint32_t index) {
  Slot& slot = in_use(index);
  slot.phase = Phase::free;
  released_.insert(index);
  slot.discard_after_round = true;
  if (!slot.in_flight) end_flight(index);
}

void Slots::keep_rings(std::uint32_t count) {
  require(count <= slots_.size(), "there are no {} slots; max_slots is {}", count, slots_.size());
  if (count <= kept_rings_ || !resident_memory_.empty()) return;
  kept_rings_ = count;
  if (!prefaulter_) prefaulter_ = std::make_unique<Prefaulter>(rings_.all());
  prefaulter_->commit_first(count * rings_.of(0).size());
}

void Slots::end_flight(std::uint32_t index) {
  slots_[index].in_flight = false;
  if (std::exchange(slots_[index].discard_after_round, false) && index >= kept_rings_) rings_.discard(index);
}

void Slots::check(std::span<const Ask> asks, Mode mode) {
  const Geometry& geometry = spec_.geometry;
  require(!asks.empty(), "a round needs at least one ask");
  protocol::SlotSet seen;
  for (const Ask& ask : asks) {
    const Slot& slot = in_use(ask.slot);
    require(!seen.contains(ask.slot), "slot {} is asked twice in one round", ask.slot);
    seen.insert(ask.slot);
    require(slot.held.end > 0, "slot {} has no rows; append some first", ask.slot);
    require(ask.anchor_token || slot.phase == Phase::prefill,
            "slot {} is decoding, so its ask needs an anchor token; to prefill again, call resume", ask.slot);
    require(static_cast<std::uint32_t>(ask.anchor_token.value_or(0)) < geometry.vocab_size,
            "the anchor token of slot {} is outside the vocabulary of {}", ask.slot, geometry.vocab_size);
    require(ask.wanted <= geometry.num_spec, "{} drafts are wanted, but num_spec is {}", ask.wanted, geometry.num_spec);
    require(!ask.sample || mode == Mode::sampled, "slot {} asks to sample, but the session is greedy", ask.slot);
  }
}

void Slots::forget_synced() {
  for (Slot& slot : slots_) slot.synced = {};
}

void Slots::drop_windows(const RowFormat& format) {
  prefaulter_.reset();
  kept_rings_ = 0;
  if (resident_memory_.empty()) rings_ = make_rings(spec_.geometry, format);
  format_ = format;
  for (Slot& slot : slots_) slot.held.begin = slot.held.end;
  forget_synced();
}

MutableBytes Slots::rows(std::uint32_t index, Range range) const {
  const std::size_t offset = static_cast<std::size_t>(range.begin) * format_.row_bytes() % rings_.slot_bytes();
  return rings_.of(index).subspan(offset, range.size() * format_.row_bytes());
}

}  // namespace dspark::client
