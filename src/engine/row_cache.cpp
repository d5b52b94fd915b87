#include "engine/row_cache.hpp"

#include <utility>

namespace dspark::engine {
namespace {

/// Far more tokens than a GPU holds the keys of. It bounds the tables.
constexpr std::size_t kMaxPlaces = std::size_t{1} << 26;
constexpr std::size_t kMaxEvictionsKept = std::size_t{1} << 16;

}  // namespace

RowCache::RowCache(std::size_t capacity_bytes, std::size_t row_bytes)
    : row_bytes_(row_bytes),
      capacity_rows_(std::clamp<std::size_t>(capacity_bytes / (row_bytes + sizeof(Label)), 1, kMaxPlaces)),
      rows_(Mapping::uncommitted(capacity_rows_ * row_bytes)),
      prefaulter_(rows_.bytes()) {
  labels_.reserve(capacity_rows_);
  evicted_places_.reserve(kMaxEvictionsKept);
  prefaulter_.commit_first(Prefaulter::kLeadBytes);
}

std::uint32_t RowCache::index_of(std::int64_t place) const {
  return static_cast<std::size_t>(place) < index_by_place_.size() ? index_by_place_[place] : kNone;
}

MutableBytes RowCache::row(std::uint32_t index) const { return rows_.bytes().subspan(index * row_bytes_, row_bytes_); }

void RowCache::erase(std::uint32_t index) {
  if (const std::uint32_t place = std::exchange(labels_[index], {}).place; place != kNone) {
    index_by_place_[place] = kNone;
  }
}

std::uint32_t RowCache::take_index() {
  if (labels_.size() < capacity_rows_) {
    labels_.emplace_back();
    prefaulter_.commit_first(labels_.size() * row_bytes_ + Prefaulter::kLeadBytes);
    return static_cast<std::uint32_t>(labels_.size() - 1);
  }
  for (;;) {
    const std::uint32_t index = next_to_evict_;
    next_to_evict_ = index + 1 == labels_.size() ? 0 : index + 1;
    if (std::exchange(labels_[index].was_used, false)) continue;
    const std::uint32_t place = labels_[index].place;
    if (place != kNone && evicted_places_.size() < kMaxEvictionsKept) evicted_places_.push_back(place);
    erase(index);
    return index;
  }
}

MutableBytes RowCache::insert(std::int64_t place, std::int64_t position) {
  const auto at = static_cast<std::size_t>(place);
  if (at >= kMaxPlaces) return {};
  if (at >= index_by_place_.size()) index_by_place_.resize(std::bit_ceil(at + 1), kNone);
  const bool is_rewritten = index_by_place_[at] != kNone;
  const std::uint32_t index = is_rewritten ? index_by_place_[at] : take_index();
  index_by_place_[at] = index;
  labels_[index] = {static_cast<std::uint32_t>(place), static_cast<std::uint32_t>(position), is_rewritten};
  return row(index);
}

Bytes RowCache::find(std::int64_t place, std::int64_t position) {
  const std::uint32_t index = index_of(place);
  if (index == kNone || labels_[index].position != position) return {};
  labels_[index].was_used = true;
  return row(index);
}

void RowCache::copy(std::int64_t from_place, std::int64_t to_place) {
  if (const std::uint32_t from = index_of(from_place); from != kNone) {
    // If the new row takes the old one's memory, it holds the right bytes already.
    if (const MutableBytes to = insert(to_place, labels_[from].position); !to.empty()) copy_bytes(row(from), to);
  } else if (const std::uint32_t stale = index_of(to_place); stale != kNone) {
    erase(stale);
  }
}

void RowCache::clear() {
  labels_.clear();
  index_by_place_.clear();
  next_to_evict_ = 0;
}

}  // namespace dspark::engine
