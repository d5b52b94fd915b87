#pragma once

#include <bit>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/bytes.hpp"
#include "drafter/native/mapped_file.hpp"
#include "drafter/native/safetensors.hpp"

namespace dspark::native {

inline constexpr std::size_t kBf16Bytes = 2;

constexpr float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
/// Nearest, ties to even. Whatever is not finite becomes infinity.
std::uint16_t to_bf16(float value);

/// Rows of bf16 values, at any alignment.
class Tensor {
 public:
  Tensor() = default;
  Tensor(std::vector<std::uint16_t> values, std::size_t columns);
  Tensor(std::shared_ptr<const MappedFile> file, Bytes values, std::size_t columns);

  [[nodiscard]] std::size_t rows() const { return bytes_.size() / (columns_ * kBf16Bytes); }
  [[nodiscard]] std::size_t columns() const { return columns_; }
  [[nodiscard]] const std::byte* row(std::size_t index) const { return &bytes_[index * columns_ * kBf16Bytes]; }
  [[nodiscard]] std::vector<float> to_floats() const;

  /// The same values in memory of the process's own, whatever becomes of the file.
  [[nodiscard]] Tensor detached() const;
  /// Takes what has been read of it out of resident memory. It stays readable.
  void release() const;

 private:
  /// One of these owns the bytes.
  std::shared_ptr<const MappedFile> file_;
  std::shared_ptr<const std::vector<std::uint16_t>> values_;
  Bytes bytes_;
  std::size_t columns_ = 1;
};

/// Leaves bf16 where it lies in the file, and rounds float16 and float32. Throws ConfigError for any other type and
/// for a value that is not finite.
Tensor read_tensor(const std::string& name, const StoredTensor& stored, std::shared_ptr<const MappedFile> file);

}  // namespace dspark::native
