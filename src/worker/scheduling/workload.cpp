#include "worker/scheduling/workload.hpp"

#include <utility>

namespace dspark::worker {
namespace {

Bytes rows_of(const Job& job, const Entry& entry) {
  const std::size_t row_bytes = job.batch.format.row_bytes();
  return job.batch.rows.subspan(entry.first_row * row_bytes, entry.row_count * row_bytes);
}

void take_rows(Entry& entry, std::uint32_t count) {
  entry.first_pos += count;
  entry.first_row += count;
  entry.row_count -= count;
}

void close_entry(Job& job, std::uint32_t index) {
  job.open.erase(index);
  job.awaited.erase(index);
}

void fail_entry(Job& job, std::uint32_t index) {
  close_entry(job, index);
  job.failed.insert(index);
}

}  // namespace

Workload::Workload(const Geometry& geometry, std::size_t places, const Memory& memory)
    : jobs_(places),
      slots_(geometry.max_slots),
      backlog_(memory.backlog, geometry.max_slots),
      batcher_(geometry, memory.staging) {
  waiting_.reserve(places);
}

Job& Workload::add(const Job& job) {
  Job& added = jobs_[job.place] = job;
  waiting_.push_back(&added);
  for (std::uint32_t index = 0; index < job.entries.size(); ++index) {
    const Entry& entry = job.entries[index];
    Slot& slot = slots_[entry.slot];
    // The window rule: rows from the entry's first on are replaced, and those before its range have left the window.
    backlog_.keep(entry.slot, {entry.range.begin, entry.first_pos});
    (slot.lost_rows ? added.failed : added.open).insert(index);
    added.lost_rows |= slot.lost_rows;
    slot = {job.place, index, entry.range.begin,
            backlog_.positions(entry.slot).empty() ? job.sent : slot.waiting_since};
  }
  return added;
}

void Workload::remove(const Job& job) {
  jobs_[job.place].open = jobs_[job.place].awaited = {};
  std::erase(waiting_, &job);
}

Entry* Workload::open_entry(std::uint32_t slot) {
  const Job& job = owner(slot);
  const std::uint32_t index = slots_[slot].index;
  return job.open.contains(index) && job.entries[index].slot == slot ? &job.entries[index] : nullptr;
}

std::uint32_t Workload::unstored_rows(std::uint32_t slot) {
  const Entry* const entry = open_entry(slot);
  return backlog_.positions(slot).size() + (entry != nullptr ? entry->row_count : 0);
}

const Batch& Workload::make_batch(std::span<const Share> shares) {
  const Job& first = owner(shares.front().slot);
  // A step that is the whole batch needs no copy of anything, which is the usual round of a lone engine.
  const bool is_whole_step =
      first.is_untouched && shares.size() == first.entries.size() &&
      std::ranges::all_of(shares, [&](const Share& share) {
        return share.serves_entry && slots_[share.slot].place == first.place && backlog_.positions(share.slot).empty();
      });
  if (is_whole_step) return *(batch_ = &first.batch);

  bool want_margins = false;
  batcher_.start(first.batch.format);
  for (const Share& share : shares) {
    add_to_batch(share);
    want_margins |= owner(share.slot).batch.want_margins;
  }
  return *(batch_ = &batcher_.finish(first.settings.mode, want_margins));
}

void Workload::add_to_batch(const Share& share) {
  const Job& job = owner(share.slot);
  const std::size_t row_bytes = job.batch.format.row_bytes();
  const Entry* const open = open_entry(share.slot);
  const Range parked = backlog_.positions(share.slot);
  const std::int64_t first_pos = parked.empty() && open != nullptr ? open->first_pos : parked.begin;
  const std::int64_t end_pos = first_pos + share.row_count;
  for (std::int64_t position = first_pos; position < end_pos;) {
    const bool is_parked = open == nullptr || position < open->first_pos;
    const Bytes rows = is_parked ? backlog_.rows_from(share.slot, position) : rows_of(job, *open);
    const std::size_t count = std::min<std::size_t>(rows.size() / row_bytes, end_pos - position);
    batcher_.add_rows(rows.first(count * row_bytes));
    position += static_cast<std::int64_t>(count);
  }
  Entry entry = share.serves_entry && open != nullptr ? *open
                                                      : Entry{.range = {slots_[share.slot].range_begin, end_pos},
                                                              .anchor_pos = end_pos,
                                                              .slot = share.slot,
                                                              .step_id = job.batch.step_id};
  entry.first_pos = first_pos;
  entry.row_count = share.row_count;
  batcher_.add_entry(entry);
}

void Workload::settle(std::span<const Share> shares, bool threw, Duration took) {
  const bool is_shared = &owner(shares.front().slot) != &owner(shares.back().slot);
  const Job* previous = nullptr;
  for (std::size_t i = 0; i < shares.size(); ++i) {
    Job& job = owner(shares[i].slot);
    if (std::exchange(previous, &job) != &job) job.drafter_time += took;
    job.is_untouched = false;
    // Nothing counts as done then. Storing rows twice is harmless.
    job.is_suspect |= threw && is_shared;
    if (threw && is_shared) continue;
    if (batch_ == &job.batch && !threw) {
      job.open = job.awaited = {};
      return;
    }
    settle_share(shares[i], protocol::results_of(batch_->results, i), threw);
  }
}

void Workload::settle_share(const Share& share, const Results& results, bool threw) {
  Job& job = owner(share.slot);
  Entry* const entry = open_entry(share.slot);
  const std::uint32_t index = slots_[share.slot].index;
  if (threw || results.failed[0] != 0) {
    drop_backlog(share.slot);
    if (entry != nullptr) fail_entry(job, index);
    if (entry != nullptr && threw) job.threw = true;
    return;
  }
  const Range parked = backlog_.positions(share.slot);
  backlog_.keep(share.slot, {parked.begin + share.row_count, parked.end});
  if (entry == nullptr) return;
  take_rows(*entry, share.row_count - std::min(share.row_count, parked.size()));
  if (share.serves_entry) protocol::copy(results, protocol::results_of(job.batch.results, index));
  if (share.serves_entry || (entry->wanted == 0 && unstored_rows(share.slot) == 0)) close_entry(job, index);
}

std::size_t Workload::park(Job& job, std::uint32_t index, std::size_t max_bytes) {
  Entry& entry = job.entries[index];
  const std::size_t row_bytes = job.batch.format.row_bytes();
  const Bytes rows = rows_of(job, entry);
  const std::uint32_t count =
      backlog_.add(entry.slot, entry.first_pos, rows.first(std::min(rows.size(), max_bytes)), row_bytes);
  take_rows(entry, count);
  if (entry.wanted == 0 && entry.row_count == 0) close_entry(job, index);
  return count * row_bytes;
}

void Workload::forget(std::uint32_t slot) {
  backlog_.keep(slot, {});
  slots_[slot].lost_rows = false;
}

void Workload::drop_backlog(std::uint32_t slot) {
  if (backlog_.positions(slot).empty()) return;
  backlog_.keep(slot, {});
  slots_[slot].lost_rows = true;
  if (open_entry(slot) != nullptr) fail_entry(owner(slot), slots_[slot].index);
}

}  // namespace dspark::worker
