// What a row holds. A session's HELLO fixes it, and everything between the engine and the drafter moves rows as bytes.
#pragma once

#include <cstring>
#include <span>

#include "dspark/spec.hpp"

namespace dspark {

/// A row is the target's hidden states at one position, in bf16, and then that position's token id if it has one.
struct RowFormat {
  enum class States : std::uint8_t {
    /// One vector for each tap, of which there may be none.
    taps,
    /// One vector: the taps after the drafter's `Projection`.
    projection,
  };

  States states = States::taps;
  /// An int32. An id outside the vocabulary stands for a position that has no token, such as part of an image.
  bool has_token = false;
  std::uint32_t states_bytes = 0;

  static RowFormat of(const Geometry& geometry, States states = States::taps) {
    const std::size_t bytes = states == States::taps ? geometry.row_bytes() : std::size_t{2} * geometry.hidden;
    return {states, geometry.reads_tokens, static_cast<std::uint32_t>(bytes)};
  }

  [[nodiscard]] constexpr std::size_t row_bytes() const {
    return states_bytes + (has_token ? sizeof(std::int32_t) : 0);
  }

  [[nodiscard]] std::span<const std::byte> states_of(std::span<const std::byte> rows, std::size_t index) const {
    return rows.subspan(index * row_bytes(), states_bytes);
  }
  /// Only with `has_token`.
  [[nodiscard]] std::int32_t token_of(std::span<const std::byte> rows, std::size_t index) const {
    std::int32_t token = 0;
    std::memcpy(&token, &rows[index * row_bytes() + states_bytes], sizeof token);
    return token;
  }
  /// Fills `rows` from as many states, which follow each other, and tokens. It reads no tokens that it has no use for.
  DSPARK_EXPORT void pack(std::span<const std::byte> states_in, std::span<const std::int32_t> tokens,
                          std::span<std::byte> rows) const;

  bool operator==(const RowFormat&) const = default;
};

}  // namespace dspark
