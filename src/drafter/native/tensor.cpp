#include "drafter/native/tensor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "dspark/error.hpp"

namespace dspark::native {
namespace {

constexpr std::uint16_t kBf16Infinity = 0x7F80;

float from_float16(std::uint16_t bits) {
  if ((bits & 0x7C00U) == 0x7C00U) return std::numeric_limits<float>::infinity();
  // The two formats' exponent biases differ by 112.
  return std::bit_cast<float>((bits & 0x8000U) << 16 | (bits & 0x7FFFU) << 13) * 0x1p112F;
}

template <typename Stored, typename ToFloat>
std::vector<std::uint16_t> round_all(const MappedFile& file, Bytes stored, ToFloat to_float) {
  std::vector<std::uint16_t> rounded;
  rounded.reserve(stored.size() / sizeof(Stored));
  file.stream(stored, [&](Bytes piece) {
    for (std::size_t at = 0; at < piece.size(); at += sizeof(Stored)) {
      rounded.push_back(to_bf16(to_float(load<Stored>(piece, at))));
    }
  });
  return rounded;
}

/// Four values at a time: adding 1 to an exponent carries into the sign bit only if the exponent is all ones.
bool all_finite(Bytes values) {
  constexpr std::uint64_t kEach = 0x0001'0001'0001'0001;
  const auto carries = [](std::uint64_t four) { return (four & (kBf16Infinity * kEach)) + 0x80 * kEach; };
  std::uint64_t seen = 0;
  std::size_t at = 0;
  for (; at + sizeof seen <= values.size(); at += sizeof seen) seen |= carries(load<std::uint64_t>(values, at));
  for (; at < values.size(); at += kBf16Bytes) seen |= carries(load<std::uint16_t>(values, at));
  return (seen & (0x8000 * kEach)) == 0;
}

}  // namespace

std::uint16_t to_bf16(float value) {
  if (!std::isfinite(value)) return kBf16Infinity;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

Tensor::Tensor(std::vector<std::uint16_t> values, std::size_t columns)
    : values_(std::make_shared<std::vector<std::uint16_t>>(std::move(values))),
      bytes_(std::as_bytes(std::span(*values_))),
      columns_(columns) {}

Tensor::Tensor(std::shared_ptr<const MappedFile> file, Bytes values, std::size_t columns)
    : file_(std::move(file)), bytes_(values), columns_(columns) {}

std::vector<float> Tensor::to_floats() const {
  std::vector<float> values(bytes_.size() / kBf16Bytes);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = from_bf16(load<std::uint16_t>(bytes_, i * kBf16Bytes));
  return values;
}

Tensor Tensor::detached() const {
  if (!file_) return *this;
  std::vector<std::uint16_t> values(bytes_.size() / kBf16Bytes);
  auto* next = reinterpret_cast<std::byte*>(values.data());
  file_->stream(bytes_, [&](Bytes piece) { next = std::copy(piece.begin(), piece.end(), next); });
  return {std::move(values), columns_};
}

void Tensor::release() const {
  if (file_) file_->release(bytes_);
}

Tensor read_tensor(const std::string& name, const StoredTensor& stored, std::shared_ptr<const MappedFile> file) {
  const auto require_finite = [&](Bytes values) {
    if (!all_finite(values)) throw ConfigError(fmt::format("tensor {} holds NaN or infinity", name));
  };
  if (stored.dtype == "BF16") {
    file->stream(stored.bytes, require_finite);
    return {std::move(file), stored.bytes, stored.shape.back()};
  }
  if (stored.dtype != "F16" && stored.dtype != "F32") {
    throw ConfigError(
        fmt::format("tensor {} is {}; use a checkpoint in bfloat16, float16 or float32", name, stored.dtype));
  }
  std::vector<std::uint16_t> rounded = stored.dtype == "F16"
                                           ? round_all<std::uint16_t>(*file, stored.bytes, from_float16)
                                           : round_all<float>(*file, stored.bytes, std::identity());
  require_finite(std::as_bytes(std::span(rounded)));
  return {std::move(rounded), stored.shape.back()};
}

}  // namespace dspark::native
