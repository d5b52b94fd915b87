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

/// An int8 product takes its input in *rounded bands*: `kMaxDepth` int16 values, then the float that scales them.
/// These count floats.
inline constexpr std::size_t kRoundedScaleAt = kMaxDepth / 2;
inline constexpr std::size_t kRoundedBandWidth = kRoundedScaleAt + 1;
constexpr std::size_t rounded_width(std::size_t inputs) { return ceil_div(inputs, kMaxDepth) * kRoundedBandWidth; }

/// `output += input × block`, where a block is the weights from `depth` inputs to one panel of outputs:
///
///   bf16   [depth / 2][panel_width][2]      two inputs share 32 bits, so one shift or mask widens either
///   int8   float scales[panel_width], then [depth / 2][panel_width][2]
struct BlockProduct {
  const std::byte* block = nullptr;
  /// Fetched into the cache meanwhile, as many bytes as `block` has.
  const std::byte* next_block = nullptr;
  std::size_t depth = 0;
  /// Floats for bf16, a rounded band for int8.
  Rows input;
  Rows output;
};

/// The keys and values of one head at consecutive positions.
struct KeyRun {
  Rows keys;
  Rows values;
};

/// One head of one request.
struct Attention {
  Rows queries;
  /// The two pieces of the ring, then the block itself.
  std::array<KeyRun, 3> runs;
  std::size_t head_dim = 0;
  /// Scratch: a row per query, a column per key.
  Rows scores;
  Rows output;
  float scale = 1;
  /// Query k sees the keys from `edge + k × edge_step` on. That may be before the first, but not inside the block.
  std::ptrdiff_t edge = 0;
  std::ptrdiff_t edge_step = 0;
  /// Query k sees no key after row k of the block.
  bool causal = false;
};

struct BestLogit {
  std::int32_t id = 0;
  /// Over the second best. NaN if any logit is not finite.
  float margin = 0;
};

struct Kernels {
  /// The value of --isa.
  std::string_view name;
  std::size_t panel_width = 0;

  void (*multiply_bf16)(const BlockProduct&) = nullptr;
  void (*multiply_int8)(const BlockProduct&) = nullptr;
  /// Makes a rounded band of up to `kMaxDepth` values. Its scale is NaN if one of them is not finite.
  void (*round_band)(const float* from, std::size_t count, float* to) = nullptr;
  void (*attend)(const Attention&) = nullptr;
  /// From bf16 at any alignment.
  void (*widen)(const std::byte* from, std::size_t count, float* to) = nullptr;
  float (*dot)(const float* a, const float* b, std::size_t count) = nullptr;
  /// RMS norm; may work in place. False if the input's squares have no finite sum.
  bool (*normalize)(const float* from, std::span<const float> weight, float epsilon, float* to) = nullptr;
  /// Turns each pair `head[i]`, `head[i + half]`. `turn` holds `half` cosines, then as many sines.
  void (*rotate)(float* head, const float* turn, std::size_t half) = nullptr;
  /// `to = silu(gate) × up`.
  void (*swiglu)(const float* gate, const float* up, std::size_t count, float* to) = nullptr;
  /// The same with GELU, in its tanh form.
  void (*geglu)(const float* gate, const float* up, std::size_t count, float* to) = nullptr;
  /// `x = cap × tanh(x / cap)`. Whatever is not finite becomes NaN.
  void (*soft_cap)(std::span<float> values, float cap) = nullptr;
  /// The lowest id wins a tie.
  BestLogit (*best_logit)(std::span<const float> logits) = nullptr;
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
