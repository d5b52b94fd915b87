// The product of 4-bit weights and 8-bit inputs. Compiled once per instruction set by kernels.cpp.
//
// Lanes run across outputs, and four inputs are broadcast at a time. All sums within a band are exact integers, so the
// result does not depend on which instructions make them.

// Highway's include guard, which opens once for each instruction set.
#if defined(DSPARK_NATIVE_MULTIPLY_INT4_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DSPARK_NATIVE_MULTIPLY_INT4_INL
#undef DSPARK_NATIVE_MULTIPLY_INT4_INL
#else
#define DSPARK_NATIVE_MULTIPLY_INT4_INL
#endif

#include "drafter/native/multiply-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dspark::native::HWY_NAMESPACE {

using Words = hn::RebindToSigned<Floats>;
using Sums = hn::Vec<Words>;

inline constexpr std::size_t kInt4PanelVectors = 2;
inline constexpr std::size_t kInt4PanelWidth = kInt4PanelVectors * kLanes;
static_assert(kRowPadding % kInt4PanelWidth == 0);
static_assert(kMaxDepth * 8 * 127 * 127 <= std::numeric_limits<std::int32_t>::max(), "a band's sum must not overflow");

/// Four inputs, or a group's sum, in every lane. As a float, for the same reason as in Int8Block.
HWY_INLINE Sums broadcast(const float* word) { return hn::BitCast(Words(), hn::Set(Floats(), *word)); }

// A group's sum starts from its inputs' word, which takes the 8 off every weight, and ends within 16 bits.
// `add_products` adds four products to each lane of it, and `scaled` multiplies it by what `widen_factors` gives.

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3

// In assembly, since Highway 1.0 lacks these instructions, and the compiler takes the dot product only in a function
// that is compiled for it as a whole.
template <bool kDotProducts>
HWY_INLINE Sums add_products(Sums sum, Sums weights, Sums inputs) {
  if constexpr (!kDotProducts) {
    Sums pairs;
    asm("vpmaddubsw %2, %1, %0" : "=v"(pairs.raw) : "v"(weights.raw), "v"(inputs.raw));
    asm("vpaddw %2, %1, %0" : "=v"(sum.raw) : "v"(sum.raw), "v"(pairs.raw));
  } else if constexpr (HWY_TARGET == HWY_AVX3) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(inputs.raw));
  } else {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(weights.raw), "x"(inputs.raw));
  }
  return sum;
}

/// With dot products the sum is in the low half of a lane. Without, it is spread over both.
template <bool kDotProducts>
HWY_INLINE Sums widen_factors(Sums factors) {
  const Sums low = factors & hn::Set(Words(), 0xFFFF);
  return kDotProducts ? low : low | hn::ShiftLeft<16>(factors);
}

HWY_INLINE Sums scaled(Sums sum, Sums factors) {
  asm("vpmaddwd %2, %1, %0" : "=v"(sum.raw) : "v"(sum.raw), "v"(factors.raw));
  return sum;
}

#else

template <bool kDotProducts>
HWY_INLINE Sums add_products(Sums sum, Sums weights, Sums inputs) {
#if HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  if constexpr (kDotProducts) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum.raw) : "w"(weights.raw), "w"(inputs.raw));
    return sum;
  }
  const int8x16_t a = vreinterpretq_s8_s32(weights.raw), b = vreinterpretq_s8_s32(inputs.raw);
  return Sums(vpadalq_s16(sum.raw, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    const auto byte = [shift](Sums four) { return hn::ShiftRight<24>(hn::ShiftLeftSame(four, shift)); };
    sum = sum + byte(weights) * byte(inputs);
  }
  return sum;
#endif
}

template <bool kDotProducts>
HWY_INLINE Sums widen_factors(Sums factors) {
  return factors;
}

HWY_INLINE Sums scaled(Sums sum, Sums factors) { return hn::ShiftRight<16>(hn::ShiftLeft<16>(sum)) * factors; }

#endif

/// The sums of one group for a tile, which stay in registers.
template <bool kDotProducts, std::size_t kRows>
HWY_INLINE void sum_group(const std::int32_t* packed, Rows input, std::size_t group,
                          Sums (&sums)[kRows][kInt4PanelVectors]) {
  const Words d;
  HWY_UNROLL(8)
  for (std::size_t row = 0; row < kRows; ++row)
    sums[row][0] = sums[row][1] = broadcast(input[row] + kGroupSumsAt + group);
  HWY_UNROLL(8)
  for (std::size_t quad = 0; quad < kGroupDepth / 4; ++quad) {
    Sums weights[kInt4PanelVectors];
    HWY_UNROLL(2)
    for (std::size_t v = 0; v < kInt4PanelVectors; ++v) {
      const Sums both = hn::LoadU(d, packed + quad / 2 * kInt4PanelWidth + v * kLanes);
      weights[v] = (quad % 2 == 0 ? both : hn::ShiftRight<4>(both)) & hn::Set(d, 0x0F0F0F0F);
    }
    HWY_UNROLL(8)
    for (std::size_t row = 0; row < kRows; ++row) {
      const Sums four = broadcast(input[row] + group * kGroupDepth / 4 + quad);
      HWY_UNROLL(2)
      for (std::size_t v = 0; v < kInt4PanelVectors; ++v)
        sums[row][v] = add_products<kDotProducts>(sums[row][v], weights[v], four);
    }
  }
}

/// Each group fetches `kAheadBytes` of the next block, from `ahead` on.
template <bool kDotProducts, std::size_t kRows, std::size_t kAheadBytes>
DSPARK_KEEP_SUMS_IN_REGISTERS HWY_NOINLINE void multiply_int4_tile(const BlockProduct& product, std::size_t first_row,
                                                                   const std::byte* ahead) {
  const Words d;
  // With a constant stride, one register finds every row.
  const Rows input = {product.input[first_row], kRoundedBandWidth, kRows};
  const auto* packed = reinterpret_cast<const std::int32_t*>(product.block);
  const auto* const scales = reinterpret_cast<const float*>(product.block + kInt4PanelWidth * product.depth / 2);
  const auto* factors = reinterpret_cast<const std::int8_t*>(scales + kInt4PanelWidth);
  HWY_ALIGN std::int32_t totals[kRows][kInt4PanelWidth];
  // Not `= {}`, for which GCC starts a slow string instruction.
  HWY_UNROLL(16)
  for (std::size_t i = 0; i < kRows * kInt4PanelVectors; ++i) hn::Store(hn::Zero(d), d, &totals[i / 2][i % 2 * kLanes]);
  for (std::size_t group = 0; group < product.depth / kGroupDepth; ++group) {
    HWY_UNROLL(10)
    for (std::size_t at = 0; at < kAheadBytes; at += kCacheLineBytes)
      __builtin_prefetch(ahead + at, /*write=*/0, /*locality=*/2);
    Sums sums[kRows][kInt4PanelVectors];
    sum_group<kDotProducts>(packed, input, group, sums);
    HWY_UNROLL(2)
    for (std::size_t v = 0; v < kInt4PanelVectors; ++v) {
      const auto narrow = hn::LoadU(hn::Rebind<std::int8_t, Words>(), factors + v * kLanes);
      const Sums wide = widen_factors<kDotProducts>(hn::PromoteTo(d, narrow));
      HWY_UNROLL(8)
      for (std::size_t row = 0; row < kRows; ++row) sums[row][v] = scaled(sums[row][v], wide);
    }
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < kRows * kInt4PanelVectors; ++i) {
      std::int32_t* const total = &totals[i / 2][i % 2 * kLanes];
      hn::Store(sums[i / 2][i % 2] + hn::Load(d, total), d, total);
    }
    packed += kGroupDepth / 8 * kInt4PanelWidth;
    factors += kInt4PanelWidth;
    ahead += kAheadBytes;
  }
  const Rows output = product.output.slice(first_row, kRows);
  HWY_UNROLL(16)
  for (std::size_t i = 0; i < kRows * kInt4PanelVectors; ++i) {
    const Floats f;
    const std::size_t row = i / 2, column = i % 2 * kLanes;
    const Vector sum = hn::ConvertTo(f, hn::Load(d, &totals[row][column])) * hn::LoadU(f, scales + column);
    float* const to = output[row] + column;
    hn::StoreU(hn::MulAdd(sum, hn::Set(f, input[row][kRoundedScaleAt]), hn::LoadU(f, to)), f, to);
  }
}

template <bool kDotProducts, std::size_t kAheadBytes, std::size_t... kIndex>
constexpr auto int4_tile_table(std::index_sequence<kIndex...> /*indices*/) {
  return std::array{&multiply_int4_tile<kDotProducts, kIndex + 1, kAheadBytes>...};
}

template <bool kDotProducts>
void multiply_int4(const BlockProduct& product) {
  // Beside the sums, the registers must hold the weights, the inputs, a mask and a product.
  constexpr unsigned kMaxTileRows = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM ? 8 : 5;
  constexpr auto kIndices = std::make_index_sequence<kMaxTileRows>();
  constexpr std::size_t kGroupBytes = kInt4PanelWidth * (kGroupDepth / 2 + 2);
  static constexpr auto kLoneTiles = int4_tile_table<kDotProducts, kGroupBytes>(kIndices);
  static constexpr auto kTiles = int4_tile_table<kDotProducts, kGroupBytes / 2>(kIndices);
  const auto rows = static_cast<unsigned>(product.input.count);
  if (rows <= kMaxTileRows) return kLoneTiles[rows - 1](product, 0, product.next_block);
  // Each tile fetches half of the next block.
  for (unsigned row = 0, tiles_left = (rows + kMaxTileRows - 1) / kMaxTileRows; tiles_left > 0; --tiles_left) {
    const unsigned tile_rows = tiles_left == 1 ? rows - row : (rows - row) / tiles_left;
    const std::size_t half = row == 0 ? 0 : kGroupBytes / 2 * kMaxDepth / kGroupDepth;
    kTiles[tile_rows - 1](product, row, product.next_block + half);
    row += tile_rows;
  }
}

}  // namespace dspark::native::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
