#include "worker/scheduling/backlog.hpp"

namespace dspark::worker {
namespace {

constexpr std::size_t kRunsPerSlot = 4;

Range overlap(Range a, Range b) {
  const std::int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

}  // namespace

Backlog::Backlog(MutableBytes memory, std::uint32_t max_slots) : memory_(memory), positions_(max_slots) {
  runs_.reserve(kRunsPerSlot * max_slots);
}

std::uint32_t Backlog::add(std::uint32_t slot, std::int64_t first_pos, Bytes rows, std::size_t row_bytes) {
  std::int64_t position = first_pos;
  // Each gap between two runs takes what fits.
  for (std::size_t next = 0; next <= runs_.size() && !rows.empty() && runs_.size() < runs_.capacity(); ++next) {
    const std::size_t begin = next == 0 ? 0 : runs_[next - 1].end_offset();
    const std::size_t end = next == runs_.size() ? memory_.size() : runs_[next].offset;
    const std::size_t count = std::min(rows.size(), end - begin) / row_bytes;
    if (count == 0) continue;
    copy_bytes(rows.first(count * row_bytes), memory_.subspan(begin));
    rows = rows.subspan(count * row_bytes);
    const Range added{position, position + static_cast<std::int64_t>(count)};
    runs_.insert(runs_.begin() + static_cast<std::ptrdiff_t>(next), {slot, added, begin, row_bytes});
    position = added.end;
  }
  Range& held = positions_[slot];
  held = {held.empty() ? first_pos : held.begin, position};
  return static_cast<std::uint32_t>(position - first_pos);
}

void Backlog::keep(std::uint32_t slot, Range kept) {
  if (positions_[slot].empty()) return;
  positions_[slot] = overlap(positions_[slot], kept);
  for (Run& run : runs_) {
    if (run.slot != slot) continue;
    const Range left = overlap(run.positions, kept);
    run.offset += static_cast<std::size_t>(left.begin - run.positions.begin) * run.row_bytes;
    run.positions = left;
  }
  std::erase_if(runs_, [](const Run& run) { return run.positions.empty(); });
}

Bytes Backlog::rows_from(std::uint32_t slot, std::int64_t position) const {
  for (const Run& run : runs_) {
    if (run.slot != slot || position < run.positions.begin || position >= run.positions.end) continue;
    return memory_.first(run.end_offset()).last(Range{position, run.positions.end}.size() * run.row_bytes);
  }
  return {};
}

}  // namespace dspark::worker
