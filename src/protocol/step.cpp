#include "protocol/step.hpp"

#include "protocol/step_reply.hpp"

namespace dspark::protocol {
namespace {

bool parse_entries(Bytes body, const Geometry& geometry, StepRequest& step) {
  SlotSet slots_seen;
  std::uint64_t row_count = 0;
  for (std::size_t i = 0; i < step.size(); ++i) {
    const StepEntry& entry = step.entries[i] = load<StepEntry>(body, step_table_bytes(i, false));
    if (entry.slot >= geometry.max_slots || slots_seen.contains(entry.slot)) return false;
    slots_seen.insert(entry.slot);
    row_count += entry.row_count;
  }
  return row_count == step.head.row_count;
}

bool parse_records(Bytes body, const Geometry& geometry, StepRequest& step) {
  if ((step.head.flags & kMargins) != 0) return false;
  for (std::size_t i = 0; i < step.size(); ++i) {
    step.records[i] = load<SampleRecord>(body, step_table_bytes(step.size(), false) + i * sizeof(SampleRecord));
    const std::uint8_t n_out = step.entries[i].n_out;
    if (step.records[i].mask > 1 || (n_out != 0 && n_out != geometry.num_spec)) return false;
  }
  return true;
}

}  // namespace

FrameStatus parse_step(Bytes body, const Geometry& geometry, StepRules rules, StepRequest& step) {
  if (body.size() < sizeof(StepHead)) return FrameStatus::malformed;
  const StepHead& head = step.head = load<StepHead>(body);
  if (head.entry_count == 0) return FrameStatus::malformed;
  if (head.entry_count > geometry.max_slots || (rules.limits_rows && head.row_count > geometry.max_rows))
    return FrameStatus::capacity;

  const std::size_t table_bytes = step_table_bytes(step.size(), rules.sampled);
  const bool releases = rules.may_release && (head.flags & kHasReleases) != 0;
  const bool well_formed =
      head.row_bytes == rules.row_bytes && step.sampled() == rules.sampled && head.rows_offset % kRowAlignment == 0 &&
      head.rows_offset >= table_bytes + (releases ? sizeof(SlotSet) : 0) &&
      body.size() == head.rows_offset + std::size_t{head.row_count} * head.row_bytes &&
      parse_entries(body, geometry, step) && (!rules.sampled || parse_records(body, geometry, step));
  if (!well_formed) return FrameStatus::malformed;
  step.released = releases ? load<SlotSet>(body, table_bytes) : SlotSet{};
  step.rows = body.subspan(head.rows_offset);
  return FrameStatus::ok;
}

std::size_t write_step_prefix(StepRequest& step, MutableBytes body) {
  std::size_t table_bytes = step_table_bytes(step.size(), step.sampled());
  if ((step.head.flags & kHasReleases) != 0) {
    store(body, table_bytes, step.released);
    table_bytes += sizeof(SlotSet);
  }
  const std::size_t prefix_bytes = round_up(table_bytes, kRowAlignment);
  step.head.rows_offset = static_cast<std::uint32_t>(prefix_bytes);
  store(body, 0, step.head);
  copy_bytes(std::as_bytes(std::span(step.entries).first(step.size())), body.subspan(sizeof(StepHead)));
  if (step.sampled()) {
    copy_bytes(std::as_bytes(std::span(step.records).first(step.size())),
               body.subspan(step_table_bytes(step.size(), false)));
  }
  std::fill_n(body.subspan(table_bytes).begin(), prefix_bytes - table_bytes, std::byte{0});
  return prefix_bytes;
}

std::uint32_t request_limit_bytes(const Geometry& geometry) {
  const std::size_t largest =
      max_step_prefix_bytes(geometry.max_slots) + geometry.max_rows * RowFormat::of(geometry).row_bytes();
  return static_cast<std::uint32_t>(std::max<std::size_t>(largest, kUsualRequestBytes));
}

std::uint32_t reply_limit_bytes(const Geometry& geometry) {
  const std::size_t largest = sizeof(Header) + step_reply_bytes(geometry.max_slots, geometry.num_spec, kSampled);
  return static_cast<std::uint32_t>(std::max<std::size_t>(largest, kUsualReplyBytes));
}

}  // namespace dspark::protocol
