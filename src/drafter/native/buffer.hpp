// The memory that a step works in. All of it is made at load.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>

#include "base/bytes.hpp"

namespace dspark::native {

inline constexpr std::size_t kCacheLineBytes = 64;
/// Every instruction set's panel of outputs divides this, so a kernel may always write whole panels to a row.
inline constexpr std::size_t kRowPadding = 192;

constexpr std::size_t ceil_div(std::size_t value, std::size_t unit) { return (value + unit - 1) / unit; }

/// In floats, for rows of this width. An odd number of cache lines spreads a column over all the cache's sets.
constexpr std::size_t row_stride(std::size_t width) {
  return round_up(width, kRowPadding) | kCacheLineBytes / sizeof(float);
}

/// Uninitialised bytes, aligned to a cache line, in huge pages where they fill one.
class Buffer {
 public:
  Buffer() = default;
  /// Throws ConfigError if the machine has no room.
  explicit Buffer(std::size_t bytes);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }

 private:
  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };
  std::unique_ptr<std::byte, Free> memory_;
};

/// A view of evenly spaced rows of floats.
struct Rows {
  float* data = nullptr;
  std::size_t stride = 0;
  std::size_t count = 0;

  float* operator[](std::size_t row) const { return data + row * stride; }
  [[nodiscard]] Rows slice(std::size_t first, std::size_t rows) const { return {(*this)[first], stride, rows}; }
  [[nodiscard]] Rows from_column(std::size_t column) const { return {data + column, stride, count}; }
};

/// Rows padded to `kRowPadding`, zero at first.
///
/// A matrix product reads a little of its input's padding and scribbles on its output's. So no buffer serves as both:
/// a NaN left in the padding by one request would reach the next.
class RowBuffer {
 public:
  RowBuffer(std::size_t rows, std::size_t width);

  float* operator[](std::size_t row) const { return rows_[row]; }
  [[nodiscard]] Rows first(std::size_t rows) const { return rows_.slice(0, rows); }
  [[nodiscard]] Rows slice(std::size_t first, std::size_t rows) const { return rows_.slice(first, rows); }

 private:
  Buffer memory_;
  Rows rows_;
};

}  // namespace dspark::native
