#include "engine/windows.hpp"

#include "base/allowance.hpp"
#include "base/log.hpp"
#include "base/text.hpp"

namespace dspark::engine {
namespace {

/// The windows come first, since a request without a slot gets no drafts at all. They leave the row cache a quarter.
MemoryShares divide(std::size_t budget_bytes, std::uint32_t slots, std::size_t ring_bytes, std::size_t cache_bytes) {
  const std::size_t affordable = (budget_bytes - std::min(cache_bytes, budget_bytes / 4)) / ring_bytes;
  if (affordable < slots) {
    log::warn("{} of memory holds the windows of only {} of {} requests; raise memory_mib, or lower window",
              mib_text(budget_bytes), std::max<std::size_t>(affordable, 1), slots);
    slots = std::max(static_cast<std::uint32_t>(affordable), 1U);
  }
  const std::size_t window_bytes = slots * ring_bytes;
  return {slots, window_bytes, std::min(cache_bytes, budget_bytes - std::min(budget_bytes, window_bytes))};
}

}  // namespace

Windows::Windows(Client& client, const EngineOptions& options)
    : client_(&client),
      options_(options),
      budget_bytes_(options.memory_bytes ? *options.memory_bytes : memory_room().bytes / 4),
      requests_(options.max_requests) {}

void Windows::start_over(const Spec& spec) {
  for (Request& request : requests_) release_slot(request);
  window_ = spec.geometry.window;
  max_position_ = spec.max_model_len;
  format_ = client_->row_format();
  const bool has_cache = options_.kv_block_size > 0;
  shares_ = divide(budget_bytes_, std::min(options_.max_requests, spec.geometry.max_slots - options_.first_slot),
                   round_up(window_ * format_.row_bytes(), page_bytes()), has_cache ? options_.row_cache_bytes : 0);
  keep_rings_ahead_of(0);
  cache_.reset();
  if (shares_.row_cache_bytes < format_.row_bytes()) return;
  places_.resize(requests_.size() * window_);
  cache_.emplace(shares_.row_cache_bytes, format_.row_bytes());
  has_lost_all_ = true;
}

void Windows::forget_cached_rows() {
  if (cache_) cache_->clear();
  has_lost_all_ = true;
}

LostRows Windows::take_lost_rows() {
  if (!cache_) return {};
  LostRows lost{std::exchange(has_lost_all_, false)};
  for (const std::uint32_t place : cache_->evicted_places()) {
    const std::int64_t block = place / options_.kv_block_size;
    if (lost.kv_blocks.empty() || lost.kv_blocks.back() != block) lost.kv_blocks.push_back(block);
  }
  cache_->forget_evictions();
  return lost;
}

std::int64_t& Windows::place_of(std::uint32_t request, std::int64_t position) {
  return places_[request * window_ + position % window_];
}

void Windows::add_request(std::uint32_t request, const NewRequest& added) {
  remove_request(request);
  if (window_ == 0) return;
  const std::int64_t first = std::max<std::int64_t>(0, added.prefill_tokens - window_);
  requests_[request].prefill_tokens = added.prefill_tokens;
  requests_[request].first_needed = first;
  requests_[request].placed = {first, first};
  set_kv_blocks(request, added.kv_blocks);
}

void Windows::set_kv_blocks(std::uint32_t request, std::span<const std::int64_t> kv_blocks) {
  if (!cache_) return;
  const std::int64_t block_size = options_.kv_block_size;
  const std::int64_t covered = std::ssize(kv_blocks) * block_size;
  Range& placed = requests_[request].placed;
  placed.end = std::max(placed.end, std::min(covered, requests_[request].prefill_tokens));
  for (std::int64_t position = placed.begin; position < std::min(placed.end, covered); ++position) {
    place_of(request, position) = kv_blocks[position / block_size] * block_size + position % block_size;
  }
}

void Windows::remove_request(std::uint32_t request) {
  release_slot(requests_[request]);
  requests_[request] = {};
}

void Windows::copy_kv_block(std::int64_t from, std::int64_t to) {
  const std::int64_t block_size = options_.kv_block_size;
  for (std::int64_t offset = 0; cache_ && offset < block_size; ++offset) {
    cache_->copy(from * block_size + offset, to * block_size + offset);
  }
}

void Windows::store(const TargetStep& step) {
  // The cache comes first, since a request can hit blocks that another one fills in the same step.
  for (std::size_t i = 0; cache_ && i < step.requests.size(); ++i) {
    if (cache_rows(step, Pass::of(step, i))) continue;
    log::warn("this model's KV cache has a layout that is not known, so prefix hits get short windows");
    cache_.reset();
    options_.kv_block_size = 0;
    shares_.row_cache_bytes = 0;
  }
  for (std::size_t i = 0; i < step.requests.size(); ++i) append_rows(step, Pass::of(step, i));
}

void Windows::pack(const TargetStep& step, const Pass& pass, Range positions, MutableBytes to) const {
  const std::size_t first = pass.start + (positions.begin - pass.kept.begin);
  format_.pack(step.rows.subspan(first * format_.states_bytes, std::size_t{positions.size()} * format_.states_bytes),
               step.tokens.subspan(first, positions.size()), to);
}

/// False if a token's place is not where the request's blocks said.
bool Windows::cache_rows(const TargetStep& step, const Pass& pass) {
  Request& request = requests_[pass.request];
  for (std::int64_t position = pass.kept.begin; position < pass.kept.end; ++position) {
    const std::int64_t place = step.kv_places[pass.start + (position - pass.kept.begin)];
    if (const MutableBytes row = cache_->insert(place, position); !row.empty()) {
      pack(step, pass, {position, position + 1}, row);
    }
    Range& placed = request.placed;
    if (position < placed.begin) continue;
    std::int64_t& known_place = place_of(pass.request, position);
    if (position < placed.end && known_place != place) return false;
    if (position < placed.end) continue;
    placed = {position > placed.end ? position : std::max(placed.begin, position + 1 - window_), position + 1};
    known_place = place;
  }
  return true;
}

void Windows::append_rows(const TargetStep& step, const Pass& pass) {
  Request& request = requests_[pass.request];
  const std::int64_t window_begin = std::max(request.first_needed, pass.kept.end - window_);
  const Range rows{std::max(pass.kept.begin, window_begin), pass.kept.end};
  if (rows.begin >= rows.end || rows.end > max_position_) return;
  const std::optional<std::uint32_t> slot = request.slot ? request.slot : take_slot();
  request.slot = slot;
  if (!slot || in_flight_[*slot]) return;
  if (rows.begin > request.held_end) {
    fill_gap(pass.request, *slot, {std::max(request.held_end, window_begin), rows.begin});
  }
  pack(step, pass, rows, client_->append(*slot, rows.begin, rows.size()));
  request.held_end = rows.end;
}

Bytes Windows::cached_row(std::uint32_t request, std::int64_t position) {
  const Range& placed = requests_[request].placed;
  if (!cache_ || position < placed.begin || position >= placed.end) return {};
  return cache_->find(place_of(request, position), position);
}

/// The gap's rows were in the KV cache already, or came while the slot could not take them.
void Windows::fill_gap(std::uint32_t index, std::uint32_t slot, Range gap) {
  const Request& request = requests_[index];
  Range found{gap.end, gap.end};
  while (found.begin > gap.begin && !cached_row(index, found.begin - 1).empty()) --found.begin;
  if (found.begin > request.held_end && request.held_end > 0) {
    client_->release(slot);
    client_->admit(slot);
  }
  if (found.empty()) return;
  const MutableBytes to = client_->append(slot, found.begin, found.size());
  for (std::uint32_t i = 0; i < found.size(); ++i) {
    copy_bytes(cached_row(index, found.begin + i), to.subspan(i * format_.row_bytes()));
  }
}

/// The lowest, which is the likeliest to be in memory and to exist on the next worker.
std::optional<std::uint32_t> Windows::take_slot() {
  const auto busy = taken_ | in_flight_;
  for (std::uint32_t count = 0; count < shares_.slots && busy.count() < shares_.slots; ++count) {
    const std::uint32_t slot = options_.first_slot + count;
    if (busy[slot]) continue;
    client_->admit(slot);
    taken_.set(slot);
    keep_rings_ahead_of(count + 1);
    return slot;
  }
  return {};
}

void Windows::keep_rings_ahead_of(std::uint32_t slot_count) {
  if (!options_.keep_memory) return;
  const std::size_t lead = std::max<std::size_t>(1, Prefaulter::kLeadBytes * shares_.slots / shares_.window_bytes);
  const auto kept = static_cast<std::uint32_t>(std::min<std::size_t>(slot_count + lead, shares_.slots));
  client_->keep_rings(options_.first_slot + kept);
}

void Windows::release_slot(Request& request) {
  request.held_end = 0;
  if (const std::optional<std::uint32_t> slot = std::exchange(request.slot, {})) {
    client_->release(*slot);
    taken_.reset(*slot);
  }
}

std::optional<std::uint32_t> Windows::slot_after(const Pass& pass) const {
  const Request& request = requests_[pass.request];
  return request.held_end == pass.kept.end ? request.slot : std::nullopt;
}

}  // namespace dspark::engine
