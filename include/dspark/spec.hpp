// What an engine and a drafter must agree on before any row is sent.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dspark/export.hpp"

namespace dspark {

/// The most slots of a session without extensions, whose RESET names them by the bits of a u32.
inline constexpr std::uint32_t kMaxSlots = 32;
/// The most slots of a worker, and of a session between our own client and worker.
inline constexpr std::uint32_t kMaxExtendedSlots = 256;
/// How many tokens the distribution of a sampled draft covers.
inline constexpr std::uint32_t kSupportSize = 32;

/// The shape of the model and of a step. The defaults are DeepSeek-V4.1-Flash.
struct Geometry {
  std::uint32_t hidden = 5120;
  /// The target's layers whose outputs make a row. -1 is the embedding, and the target's depth is its output after
  /// the final norm. A drafter that reads tokens may have none.
  std::vector<std::int32_t> taps = {37, 38, 39};
  /// How many of a request's newest positions the drafter sees.
  std::uint32_t window = 128;
  /// Drafts per request and round.
  std::uint32_t num_spec = 5;
  std::uint32_t vocab_size = 129280;
  std::uint32_t noise_token = 128799;
  std::uint32_t max_slots = 4;
  /// Rows in one step, over all its requests. A longer window is sent in several steps.
  std::uint32_t max_rows = 512;
  /// Each row comes with the token id of its position.
  bool reads_tokens = false;

  /// Of a row's taps, one bf16 vector each. `RowFormat` has the size of a row as it is sent.
  [[nodiscard]] std::size_t row_bytes() const { return std::size_t{2} * hidden * taps.size(); }
  /// Throws ConfigError if the protocol cannot carry this shape.
  DSPARK_EXPORT void validate() const;

  bool operator==(const Geometry&) const = default;
};

/// Names a set of weights. The protocol only compares it.
using Identity = std::array<std::uint8_t, 32>;

/// Reads 64 hex digits of any case; throws ConfigError on anything else.
DSPARK_EXPORT Identity parse_identity(std::string_view hex);
DSPARK_EXPORT std::string to_hex(const Identity& identity);

/// What a drafter is and offers.
struct Spec {
  Geometry geometry;
  Identity identity{};
  Identity markov_identity{};
  /// The highest position that a session may ask for.
  std::uint32_t max_model_len = 1U << 20;
  bool offers_greedy = true;
  bool offers_margins = false;
  bool offers_sampling = false;
};

/// The fields of a spec that someone gave. A checkpoint or a worker supplies the rest.
struct PartialSpec {
  std::optional<std::uint32_t> hidden;
  std::optional<std::vector<std::int32_t>> taps;
  std::optional<std::uint32_t> window;
  std::optional<std::uint32_t> num_spec;
  std::optional<std::uint32_t> vocab_size;
  std::optional<std::uint32_t> noise_token;
  std::optional<std::uint32_t> max_slots;
  std::optional<std::uint32_t> max_rows;
  std::optional<std::uint32_t> max_model_len;
  std::optional<Identity> identity;
  std::optional<Identity> markov_identity;
  std::optional<bool> reads_tokens;
};

}  // namespace dspark
