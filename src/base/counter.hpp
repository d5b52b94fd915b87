// Figures that one thread writes and any thread reads, at the cost of a plain increment.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace dspark {

class Counter {
 public:
  void add(std::uint64_t amount = 1) { set(get() + amount); }
  void set(std::uint64_t value) { value_.store(value, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

/// Counts values in buckets that are exact below 32 and at most 1/16 wide above.
class Histogram {
 public:
  void record(std::uint32_t value) {
    buckets_[bucket_of(value)].add();
    sum_.add(value);
  }

  /// Exact if `limit` is a power of two.
  [[nodiscard]] std::uint64_t count_below(std::uint32_t limit) const { return count_before(bucket_of(limit)); }
  [[nodiscard]] std::uint64_t count() const { return count_before(kBuckets); }
  [[nodiscard]] std::uint64_t sum() const { return sum_.get(); }

  /// The lower edge of the bucket that holds the quantile; 0 if nothing was recorded.
  [[nodiscard]] std::uint64_t quantile(double fraction) const {
    const double rank = fraction * static_cast<double>(count());
    std::uint64_t seen = 0;
    for (std::size_t bucket = 0; bucket < kBuckets; ++bucket) {
      seen += buckets_[bucket].get();
      if (static_cast<double>(seen) < rank) continue;
      return bucket < kPerOctave ? bucket : (kPerOctave + bucket % kPerOctave) << (bucket / kPerOctave - 1);
    }
    return 0;
  }

 private:
  static constexpr std::uint32_t kPerOctave = 16;
  static constexpr std::size_t kBuckets = std::size_t{29} * kPerOctave;

  static constexpr std::size_t bucket_of(std::uint32_t value) {
    const auto shift = static_cast<std::uint32_t>(std::bit_width(value / (2 * kPerOctave)));
    return shift * kPerOctave + (value >> shift);
  }

  [[nodiscard]] std::uint64_t count_before(std::size_t end) const {
    std::uint64_t total = 0;
    for (std::size_t bucket = 0; bucket < end; ++bucket) total += buckets_[bucket].get();
    return total;
  }

  std::array<Counter, kBuckets> buckets_;
  Counter sum_;
};

}  // namespace dspark
