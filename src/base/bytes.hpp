// Wire structs are copied in and out of byte buffers, since a buffer promises no alignment.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

namespace dspark {

static_assert(std::endian::native == std::endian::little, "wire structs are laid out in the machine's byte order");

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

template <typename T>
T load(Bytes from, std::size_t offset = 0) {
  static_assert(std::is_trivially_copyable_v<T>);
  T value;
  std::memcpy(&value, from.subspan(offset, sizeof value).data(), sizeof value);
  return value;
}

template <typename T>
void store(MutableBytes to, std::size_t offset, const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  std::memcpy(to.subspan(offset, sizeof value).data(), &value, sizeof value);
}

/// The two may overlap.
inline void copy_bytes(Bytes from, MutableBytes to) {
  if (!from.empty()) std::memmove(to.first(from.size()).data(), from.data(), from.size());
}

template <typename T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span{&value, 1});
}

constexpr std::size_t round_up(std::size_t value, std::size_t unit) { return (value + unit - 1) / unit * unit; }

/// A NUL-padded wire string. Longer text is cut.
template <std::size_t kSize>
constexpr std::array<char, kSize> padded(std::string_view text) {
  std::array<char, kSize> field{};
  std::copy_n(text.begin(), std::min(text.size(), kSize), field.begin());
  return field;
}

/// A peer need not end its string with a NUL.
template <std::size_t kSize>
constexpr std::string_view unpadded(const std::array<char, kSize>& field) {
  return {field.begin(), std::find(field.begin(), field.end(), '\0')};
}

}  // namespace dspark
