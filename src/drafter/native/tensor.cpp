#include "drafter/native/tensor.hpp"

#include <algorithm>

namespace dspark::native {
namespace {

float from_float16(std::uint16_t bits) {
  // The two formats' exponent biases differ by 112.
  return std::bit_cast<float>((bits & 0x8000U) << 16 | (bits & 0x7FFFU) << 13) * 0x1p112F;
}

}  // namespace

std::uint16_t to_bf16(float value) {
  constexpr float kLargest = from_bf16(0x7F7F);
  const auto bits = std::bit_cast<std::uint32_t>(std::clamp(value, -kLargest, kLargest));
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

std::vector<float> Tensor::to_floats() const {
  std::vector<float> floats(values_.size());
  std::ranges::transform(values_, floats.begin(), from_bf16);
  return floats;
}

Tensor read_tensor(const checkpoint::Checkpoint& checkpoint, const std::string& name) {
  const checkpoint::StoredTensor& stored = checkpoint.stored(name);
  std::vector<std::uint16_t> values(stored.bytes / kBf16Bytes);
  const MutableBytes bytes = std::as_writable_bytes(std::span(values));
  checkpoint.read(name, bytes);
  if (stored.dtype == "F16") {
    for (std::uint16_t& value : values) value = to_bf16(from_float16(value));
  } else if (stored.dtype == "F32") {
    std::vector<std::uint16_t> rounded(values.size() / 2);
    for (std::size_t i = 0; i < rounded.size(); ++i) rounded[i] = to_bf16(load<float>(bytes, i * sizeof(float)));
    values = std::move(rounded);
  }
  return {std::move(values), stored.shape.back()};
}

}  // namespace dspark::native
