// The matrix product, which is nearly all of a step. Compiled once per instruction set by kernels.cpp.
//
// Lanes run across outputs and each input is broadcast. So a tile's sums stay in registers for a whole block, no sum
// crosses lanes, and the weights are read as one forward stream.

// Highway's include guard, which opens once for each instruction set.
#if defined(DSPARK_NATIVE_MULTIPLY_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DSPARK_NATIVE_MULTIPLY_INL
#undef DSPARK_NATIVE_MULTIPLY_INL
#else
#define DSPARK_NATIVE_MULTIPLY_INL
#endif

#include <hwy/highway.h>

#include <utility>

#include "drafter/native/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace dspark::native::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

inline constexpr std::size_t kLanes = hn::MaxLanes(Floats());
inline constexpr std::size_t kPanelVectors = 3;
inline constexpr std::size_t kPanelWidth = kPanelVectors * kLanes;
/// A tile's sums, a panel of weights and one input must fit in the registers, of which there are 32 or 16.
inline constexpr std::size_t kMaxTileRows = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 8 : 4;
static_assert(kRowPadding % kPanelWidth == 0 && kRowPadding % kDepthStep == 0);

struct Bf16Block {
  static constexpr std::size_t kScaleBytes = 0;
  static constexpr std::size_t kStepBytes = kDepthStep * kPanelWidth * 2;

  static HWY_INLINE Vector weights(const std::byte* step, std::size_t input, std::size_t column) {
    const hn::RebindToUnsigned<Floats> words;
    const auto pairs =
        hn::LoadU(words, reinterpret_cast<const std::uint32_t*>(step) + input / 2 * kPanelWidth + column);
    return hn::BitCast(Floats(),
                       input % 2 == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(words, 0xFFFF0000U)));
  }
  static HWY_INLINE Vector scales(const std::byte* /*block*/, std::size_t /*column*/) {
    return hn::Set(Floats(), 1.0F);
  }
};

struct Int8Block {
  static constexpr std::size_t kScaleBytes = kPanelWidth * sizeof(float);
  static constexpr std::size_t kStepBytes = kDepthStep * kPanelWidth;

  static HWY_INLINE Vector weights(const std::byte* step, std::size_t input, std::size_t column) {
    const auto* bytes = reinterpret_cast<const std::int8_t*>(step) + input * kPanelWidth + column;
    const auto narrow = hn::LoadU(hn::Rebind<std::int8_t, Floats>(), bytes);
    return hn::ConvertTo(Floats(), hn::PromoteTo(hn::RebindToSigned<Floats>(), narrow));
  }
  static HWY_INLINE Vector scales(const std::byte* block, std::size_t column) {
    return hn::LoadU(Floats(), reinterpret_cast<const float*>(block) + column);
  }
};

/// A tile's share of fetching the next block, which is read at several places at once: a CPU keeps more requests to
/// memory in flight that way.
template <typename Block>
struct Lookahead {
  static constexpr std::size_t kStreams = ceil_div(Block::kStepBytes, kCacheLineBytes);
  static constexpr std::size_t kStreamBytes =
      (Block::kScaleBytes + kMaxDepth / kDepthStep * Block::kStepBytes) / kStreams;

  Lookahead(const BlockProduct& product, std::size_t tile, std::size_t tiles)
      : next(product.next_block + kStreamBytes * tile / tiles),
        stride(ceil_div(kStreamBytes, tiles * product.depth / kDepthStep)) {}

  HWY_INLINE void step() {
    HWY_UNROLL(3)
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(next + stream * kStreamBytes, /*write=*/0, /*locality=*/2);
    }
    next += stride;
  }

  const std::byte* next;
  std::size_t stride;
};

template <typename Block, std::size_t kRows>
#if HWY_COMPILER_GCC_ACTUAL
// GCC's usual register allocator moves the sums around inside the loop, and on AVX2 spills them.
__attribute__((optimize("ira-algorithm=priority")))
#endif
HWY_NOINLINE void
multiply_tile(const BlockProduct& product, std::size_t first_row, Lookahead<Block> ahead) {
  const Floats d;
  const Rows input = product.input.slice(first_row, kRows);
  const std::size_t depth = product.depth;

  Vector sums[kRows][kPanelVectors];
  HWY_UNROLL(8)
  for (std::size_t row = 0; row < kRows; ++row) {
    HWY_UNROLL(3)
    for (std::size_t v = 0; v < kPanelVectors; ++v) sums[row][v] = hn::Zero(d);
  }

  const std::byte* step = product.block + Block::kScaleBytes;
  for (std::size_t k = 0; k < depth; k += kDepthStep, step += Block::kStepBytes) {
    ahead.step();
    HWY_UNROLL(2)
    for (std::size_t i = 0; i < kDepthStep; ++i) {
      Vector weights[kPanelVectors];
      HWY_UNROLL(3)
      for (std::size_t v = 0; v < kPanelVectors; ++v) weights[v] = Block::weights(step, i, v * kLanes);
      HWY_UNROLL(8)
      for (std::size_t row = 0; row < kRows; ++row) {
        const Vector value = hn::Set(d, input[row][k + i]);
        HWY_UNROLL(3)
        for (std::size_t v = 0; v < kPanelVectors; ++v) sums[row][v] = hn::MulAdd(weights[v], value, sums[row][v]);
      }
    }
  }

  const Rows output = product.output.slice(first_row, kRows);
  HWY_UNROLL(3)
  for (std::size_t v = 0; v < kPanelVectors; ++v) {
    const Vector scales = Block::scales(product.block, v * kLanes);
    HWY_UNROLL(8)
    for (std::size_t row = 0; row < kRows; ++row) {
      float* to = output[row] + v * kLanes;
      hn::StoreU(hn::MulAdd(sums[row][v], scales, hn::LoadU(d, to)), d, to);
    }
  }
}

template <typename Block, std::size_t... kIndex>
constexpr auto tile_table(std::index_sequence<kIndex...> /*indices*/) {
  return std::array{&multiply_tile<Block, kIndex + 1>...};
}

/// The first tile finds the block in the outer cache and leaves it in the inner one for the others.
template <typename Block>
void multiply_block(const BlockProduct& product) {
  static constexpr auto kTiles = tile_table<Block>(std::make_index_sequence<kMaxTileRows>());
  const std::size_t rows = product.input.count;
  const std::size_t tiles = ceil_div(rows, kMaxTileRows);
  for (std::size_t tile = 0, row = 0; tile < tiles; ++tile) {
    const std::size_t tile_rows = ceil_div(rows - row, tiles - tile);
    kTiles[tile_rows - 1](product, row, {product, tile, tiles});
    row += tile_rows;
  }
}

}  // namespace dspark::native::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
