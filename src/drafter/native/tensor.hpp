#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "drafter/checkpoint/checkpoint.hpp"

namespace dspark::native {

inline constexpr std::size_t kBf16Bytes = 2;

constexpr float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
/// Nearest, ties to even. The value must be finite, and so is the result.
std::uint16_t to_bf16(float value);

/// Rows of bf16 values.
class Tensor {
 public:
  Tensor() = default;
  Tensor(std::vector<std::uint16_t> values, std::size_t columns) : values_(std::move(values)), columns_(columns) {}

  [[nodiscard]] std::size_t rows() const { return values_.size() / columns_; }
  [[nodiscard]] std::size_t columns() const { return columns_; }
  [[nodiscard]] const std::byte* row(std::size_t index) const {
    return reinterpret_cast<const std::byte*>(&values_[index * columns_]);
  }
  [[nodiscard]] std::span<const std::uint16_t> values() const { return values_; }
  [[nodiscard]] std::vector<float> to_floats() const;

 private:
  std::vector<std::uint16_t> values_;
  std::size_t columns_ = 1;
};

/// Rounds float16 and float32.
Tensor read_tensor(const checkpoint::Checkpoint& checkpoint, const std::string& name);

}  // namespace dspark::native
