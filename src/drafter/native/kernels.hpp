// The arithmetic, written once and compiled for each instruction set.
//
// No kernel's order of operations depends on how many rows it is given or on which thread runs it. That is why a
// request's result is the same, bit for bit, whatever it is batched with.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "drafter/native/buffer.hpp"

namespace dspark::native {

/// A block's depth is a multiple of the step, and lets the block fit in the first-level cache.
inline constexpr std::size_t kMaxDepth = 256;
inline constexpr std::size_t kDepthStep = 2;

/// The int4 weights of so many inputs share a scale. An int4 block's depth is a multiple of it.
inline constexpr std::size_t kGroupDepth = 32;

/// An integer product takes its input in *rounded bands*, which end in the float that scales them. For int8 a band has
/// `kMaxDepth` int16 values. For int4 it has as many int8 values, and then a word for each group: in its low half, the
/// sum of the group's values times -8. These count floats.
inline constexpr std::size_t kGroupSumsAt = kMaxDepth / 4;
inline constexpr std::size_t kRoundedScaleAt = kMaxDepth / 2;
inline constexpr std::size_t kRoundedBandWidth = kRoundedScaleAt + 1;

/// What a 2-bit weight stands for, in units of the weights' root mean square: the best four for a normal distribution.
inline constexpr std::array<float, 4> kInt2Levels = {-1.51F, -0.453F, 0.453F, 1.51F};
/// For int2 a band has a table for each two inputs, and then the scale. Entry a + 4b is the sum of the first input
/// times level a and the second times level b, plus `kTableMiddle`.
inline constexpr std::size_t kTableBytes = 16;
inline constexpr std::size_t kTableMiddle = 31;
inline constexpr std::size_t kTableScaleAt = kMaxDepth / 2 * kTableBytes / sizeof(float);
inline constexpr std::size_t kTableBandWidth = kTableScaleAt + kCacheLineBytes / sizeof(float);

/// The floats that a row of so many inputs takes.
constexpr std::size_t rounded_width(std::size_t inputs, std::size_t band_width = kRoundedBandWidth) {
  return ceil_div(inputs, kMaxDepth) * band_width;
}

/// `output += input × block`, where a block is the weights from `depth` inputs to one panel of outputs:
///
///   bf16   [depth / 2][panel_width][2]      two inputs share 32 bits, so one shift or mask widens either
///   int8   float scales[panel_width], then [depth / 2][panel_width][2]
///   int4   [depth / 8][panel_width][4], then float scales[panel_width], then int8 factors[groups][panel_width].
///          Byte [j][output][k] has input 8j + k in its low half and 8j + 4 + k in its high one. A weight is
///          scale × factor × (half - 8).
///   int2   [depth / 4][panel_width / 4][4], then float scales[panel_width]. Byte [j][lane][k] has inputs 4j to 4j + 3,
///          from its lowest bits on, for output k × panel_width / 4 + lane.
struct BlockProduct {
  const std::byte* block = nullptr;
  /// Fetched into the cache meanwhile, as many bytes as `block` has.
  const std::byte* next_block = nullptr;
  std::size_t depth = 0;
  /// Floats for bf16, and else rounded bands, one after the other.
  Rows input;
  Rows output;
};

/// How a head's key or value is stored. With int16, a float follows the integers, and scales them.
enum class KeyFormat : std::uint8_t { float32, int16 };

constexpr std::size_t head_bytes(KeyFormat format, std::size_t head_dim) {
  return format == KeyFormat::int16 ? head_dim * sizeof(std::int16_t) + sizeof(float) : head_dim * sizeof(float);
}

/// The keys and values of one head at `count` consecutive positions.
struct KeyRun {
  const std::byte* keys = nullptr;
  const std::byte* values = nullptr;
  std::size_t stride_bytes = 0;
  std::size_t count = 0;
  KeyFormat format = KeyFormat::float32;

  static KeyRun of(Rows keys, Rows values) {
    return {reinterpret_cast<const std::byte*>(keys.data), reinterpret_cast<const std::byte*>(values.data),
            keys.stride * sizeof(float), keys.count};
  }
};

/// Attention takes so many keys or values at a time, which fit the first-level cache.
inline constexpr std::size_t kPieceRows = 36;

/// Room for a piece as floats, and for each lane's query, output and scores.
constexpr std::size_t attention_scratch_floats(std::size_t keys, std::size_t head_dim, std::size_t query_lanes) {
  return kPieceRows * head_dim + (2 * head_dim + keys) * query_lanes;
}

/// Some of the queries of one request that share a key head. Query i is row i % `queries.count` of head
/// i / `queries.count`, and the heads lie side by side.
struct Attention {
  Rows queries;
  std::size_t first_query = 0;
  /// At most `Kernels::query_lanes`.
  std::size_t query_count = 0;
  /// The two pieces of the ring, then the block itself.
  std::array<KeyRun, 3> runs;
  std::size_t head_dim = 0;
  /// Of `attention_scratch_floats`.
  float* scratch = nullptr;
  /// Laid out as the queries are.
  Rows output;
  float scale = 1;
  /// Row k sees the keys from `edge + k × edge_step` on. That may be before the first, but not inside the block.
  std::ptrdiff_t edge = 0;
  std::ptrdiff_t edge_step = 0;
  /// Row k sees no key after row k of the block.
  bool causal = false;
};

struct BestLogit {
  std::int32_t id = 0;
  /// Over the second best. NaN if any logit is not finite.
  float margin = 0;
};

struct Candidate {
  float logit = 0;
  std::uint32_t index = 0;
};

/// The logit of a token that is no candidate: never drawn and never best. Unlike minus infinity, it is not a fault.
inline constexpr float kOutOfReach = -1e30F;

struct Kernels {
  /// The value of --isa.
  std::string_view name;
  std::size_t panel_width = 0;

  std::size_t int4_panel_width = 0;
  std::size_t int2_panel_width = 0;
  std::size_t query_lanes = 0;
  /// Whether `multiply_int4` uses the dot-product instructions that only some CPUs of this set have.
  bool uses_dot_products = false;

  void (*multiply_bf16)(const BlockProduct&) = nullptr;
  void (*multiply_int8)(const BlockProduct&) = nullptr;
  void (*multiply_int4)(const BlockProduct&) = nullptr;
  void (*multiply_int2)(const BlockProduct&) = nullptr;
  /// Each makes a rounded band of up to `kMaxDepth` values. Its scale is NaN if one of them is not finite.
  void (*round_for_int8)(const float* from, std::size_t count, float* to) = nullptr;
  void (*round_for_int4)(const float* from, std::size_t count, float* to) = nullptr;
  void (*tabulate_for_int2)(const float* from, std::size_t count, float* to) = nullptr;
  void (*attend)(const Attention&) = nullptr;
  /// From bf16 at any alignment.
  void (*widen)(const std::byte* from, std::size_t count, float* to) = nullptr;
  float (*dot)(const float* a, const float* b, std::size_t count) = nullptr;
  /// RMS norm; may work in place. False if the input's squares have no finite sum.
  bool (*normalize)(const float* from, std::span<const float> weight, float epsilon, float* to) = nullptr;
  /// Rotates each pair `head[i]`, `head[i + half]`. `cos_sin` holds `half` cosines, then as many sines.
  void (*rotate)(float* head, const float* cos_sin, std::size_t half) = nullptr;
  /// `to = silu(gate) × up`.
  void (*swiglu)(const float* gate, const float* up, std::size_t count, float* to) = nullptr;
  /// The same with GELU, in its tanh form.
  void (*geglu)(const float* gate, const float* up, std::size_t count, float* to) = nullptr;
  /// `x = cap × tanh(x / cap)`. Whatever is not finite becomes NaN.
  void (*soft_cap)(std::span<float> values, float cap) = nullptr;
  /// The lowest id wins a tie.
  BestLogit (*best_logit)(std::span<const float> logits) = nullptr;
  /// Fills `best` with the highest logits, of which there must be enough, in falling order and ties to the lower index.
  /// False if any logit is not finite.
  bool (*shortlist)(std::span<const float> logits, std::span<Candidate> best) = nullptr;
};

inline void multiply_each(std::span<float> values, float factor) {
  if (factor == 1) return;
  for (float& value : values) value *= factor;
}

/// What this CPU can run, best first. Never empty.
std::vector<Kernels> runnable_kernels();
/// An empty name gives the best. Throws ConfigError if this CPU cannot run the one named.
Kernels choose_kernels(std::string_view name);

}  // namespace dspark::native
