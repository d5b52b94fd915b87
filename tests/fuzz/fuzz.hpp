// What the fuzz targets share.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/bytes.hpp"
#include "dspark/spec.hpp"

#define REQUIRE(condition) ((condition) ? void() : dspark::fuzz::fail(__FILE__, __LINE__, #condition))

namespace dspark::fuzz {

[[noreturn]] inline void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
  std::abort();
}

/// Hands out the fuzzer's bytes from the front.
class Input {
 public:
  Input(const std::uint8_t* data, std::size_t size) : rest_(std::as_bytes(std::span(data, size))) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  /// Fewer if the input runs out.
  Bytes take_bytes(std::size_t count) {
    count = std::min(count, rest_.size());
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }
  Bytes take_rest() { return take_bytes(rest_.size()); }
  /// Zeros make up for what is missing.
  template <typename T>
  T take() {
    std::array<std::byte, sizeof(T)> bytes{};
    copy_bytes(take_bytes(sizeof(T)), bytes);
    return load<T>(bytes);
  }

 private:
  Bytes rest_;
};

/// Small, so that short inputs reach every limit. The fifth tap takes a HELLO past its fixed part.
inline Geometry tiny_geometry() {
  return {.hidden = 1,
          .taps = {1, 2, 3, 4, 5},
          .window = 4,
          .num_spec = 2,
          .vocab_size = 40,
          .noise_token = 39,
          .max_slots = 3,
          .max_rows = 8};
}

}  // namespace dspark::fuzz
