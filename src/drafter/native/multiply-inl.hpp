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

#include <cstring>
#include <limits>
#include <utility>

#include "drafter/native/kernels.hpp"

#if HWY_COMPILER_GCC_ACTUAL
// Left to itself, GCC spills the sums: it moves them around inside the loop, keeps two copies of the integer ones, and
// on Arm loads every input early.
#define DSPARK_KEEP_SUMS_IN_REGISTERS \
  __attribute__((optimize("ira-algorithm=priority", "no-tree-pre", "no-tree-reassoc", "no-schedule-insns")))
#else
#define DSPARK_KEEP_SUMS_IN_REGISTERS
#endif

HWY_BEFORE_NAMESPACE();
namespace dspark::native::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

inline constexpr std::size_t kLanes = hn::MaxLanes(Floats());
inline constexpr std::size_t kPanelVectors = 3;
inline constexpr std::size_t kPanelWidth = kPanelVectors * kLanes;
static_assert(kRowPadding % kPanelWidth == 0 && kRowPadding % kDepthStep == 0);

// The two formats. Each takes a step of two inputs in `kPasses` multiply-adds. `kMaxTileRows` is as many rows as leave
// room in the registers, of which there are 32 or 16, for the tile's sums, a panel of weights and an input.

struct Bf16Block {
  static constexpr std::size_t kScaleBytes = 0;
  static constexpr std::size_t kStepBytes = kDepthStep * kPanelWidth * 2;
  static constexpr std::size_t kPasses = 2;
  static constexpr std::size_t kMaxTileRows = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM ? 8 : 4;
  using Operand = Vector;

  static HWY_INLINE Operand weights(const std::byte* step, std::size_t pass, std::size_t column) {
    const hn::RebindToUnsigned<Floats> words;
    const auto pairs = hn::LoadU(words, reinterpret_cast<const std::uint32_t*>(step) + column);
    return hn::BitCast(Floats(), pass == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(words, 0xFFFF0000U)));
  }
  static HWY_INLINE Operand input(const float* row, std::size_t step, std::size_t pass) {
    return hn::Set(Floats(), row[kDepthStep * step + pass]);
  }

  struct Sum {
    // GCC compiles an implicit constructor without the instruction set, and then cannot inline NEON's into it.
    HWY_INLINE Sum() {}
    HWY_INLINE void clear() { value = hn::Zero(Floats()); }
    HWY_INLINE void add(Operand weights, Operand input) { value = hn::MulAdd(weights, input, value); }
    HWY_INLINE Vector plus(Vector before, const std::byte* /*block*/, std::size_t /*column*/,
                           const float* /*row*/) const {
      return value + before;
    }

    Vector value;
  };
};

/// In integers, because x86 multiplies twice as many 16-bit numbers at a time as floats.
struct Int8Block {
  static constexpr std::size_t kScaleBytes = kPanelWidth * sizeof(float);
  static constexpr std::size_t kStepBytes = kDepthStep * kPanelWidth;
  /// NEON has two registers to a sum. AVX2 needs one more for the product.
  static constexpr std::size_t kMaxTileRows = HWY_TARGET == HWY_AVX3 ? 8 : HWY_ARCH_ARM ? 4 : 3;
  static_assert(kMaxDepth * 128 * 32768 <= std::numeric_limits<std::int32_t>::max(), "a block's sum must not overflow");
  using Words = hn::RebindToSigned<Floats>;

#if HWY_TARGET == HWY_SCALAR
  // A vector of one lane cannot hold a pair.
  static constexpr std::size_t kPasses = 2;
  using Halves = hn::Rebind<std::int16_t, Floats>;
  using Broadcast = Halves;
#else
  static constexpr std::size_t kPasses = 1;
  using Halves = hn::Repartition<std::int16_t, Floats>;
  /// Only for their bits: AMD's cores broadcast a float without taking up an arithmetic unit.
  using Broadcast = Floats;
#endif
  using Operand = hn::Vec<Halves>;

  static HWY_INLINE Operand weights(const std::byte* step, std::size_t pass, std::size_t column) {
    const auto* bytes = reinterpret_cast<const std::int8_t*>(step) + kDepthStep * column + pass;
    return hn::PromoteTo(Halves(), hn::LoadU(hn::Rebind<std::int8_t, Halves>(), bytes));
  }
  static HWY_INLINE Operand input(const float* row, std::size_t step, std::size_t pass) {
    hn::TFromD<Broadcast> bits = 0;
    std::memcpy(&bits, reinterpret_cast<const std::byte*>(row + step) + pass * sizeof bits, sizeof bits);
    return hn::BitCast(Halves(), hn::Set(Broadcast(), bits));
  }

  struct Sum {
    HWY_INLINE Sum() {}
    HWY_INLINE void clear() { first = second = hn::Zero(Words()); }
    HWY_INLINE void add(Operand weights, Operand input) {
      first = hn::ReorderWidenMulAccumulate(Words(), weights, input, first, second);
    }
    HWY_INLINE Vector plus(Vector before, const std::byte* block, std::size_t column, const float* row) const {
      const Floats d;
      const Vector scales = hn::LoadU(d, reinterpret_cast<const float*>(block) + column);
      const Vector sum = hn::ConvertTo(d, hn::RearrangeToOddPlusEven(first, second));
      return hn::MulAdd(sum * scales, hn::Set(d, row[kRoundedScaleAt]), before);
    }

    hn::Vec<Words> first;
    hn::Vec<Words> second;
  };
};

/// A tile's share of fetching the next block, which is read at several places at once: a CPU keeps more requests to
/// memory in flight that way.
template <typename Block>
struct Lookahead {
  static constexpr std::size_t kStreams = ceil_div(Block::kStepBytes, kCacheLineBytes);
  static constexpr std::size_t kStreamBytes =
      (Block::kScaleBytes + kMaxDepth / kDepthStep * Block::kStepBytes) / kStreams;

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
DSPARK_KEEP_SUMS_IN_REGISTERS HWY_NOINLINE void multiply_tile(const BlockProduct& product, std::size_t first_row,
                                                              Lookahead<Block> ahead) {
  const Rows input = product.input.slice(first_row, kRows);
  const std::size_t steps = product.depth / kDepthStep;

  typename Block::Sum sums[kRows][kPanelVectors];
  HWY_UNROLL(8)
  for (std::size_t row = 0; row < kRows; ++row) {
    HWY_UNROLL(3)
    for (std::size_t v = 0; v < kPanelVectors; ++v) sums[row][v].clear();
  }

  const std::byte* stored = product.block + Block::kScaleBytes;
  for (std::size_t step = 0; step < steps; ++step, stored += Block::kStepBytes) {
    ahead.step();
    HWY_UNROLL(2)
    for (std::size_t pass = 0; pass < Block::kPasses; ++pass) {
      typename Block::Operand weights[kPanelVectors];
      HWY_UNROLL(3)
      for (std::size_t v = 0; v < kPanelVectors; ++v) weights[v] = Block::weights(stored, pass, v * kLanes);
      HWY_UNROLL(8)
      for (std::size_t row = 0; row < kRows; ++row) {
        const typename Block::Operand value = Block::input(input[row], step, pass);
        HWY_UNROLL(3)
        for (std::size_t v = 0; v < kPanelVectors; ++v) sums[row][v].add(weights[v], value);
      }
    }
  }

  const Floats d;
  const std::byte* block = product.block;
  const Rows output = product.output.slice(first_row, kRows);
  HWY_UNROLL(8)
  for (std::size_t row = 0; row < kRows; ++row) {
    HWY_UNROLL(3)
    for (std::size_t v = 0; v < kPanelVectors; ++v) {
      float* to = output[row] + v * kLanes;
      hn::StoreU(sums[row][v].plus(hn::LoadU(d, to), block, v * kLanes, input[row]), d, to);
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
  static constexpr auto kTiles = tile_table<Block>(std::make_index_sequence<Block::kMaxTileRows>());
  const std::size_t rows = product.input.count;
  const std::size_t tiles = ceil_div(rows, Block::kMaxTileRows);
  // The tiles are as even as can be, and share the fetching evenly.
  const std::size_t short_rows = rows / tiles;
  const std::size_t tall_tiles = rows % tiles;
  const std::size_t steps = product.depth / kDepthStep;
  const std::size_t share_bytes = Lookahead<Block>::kStreamBytes / tiles;
  const std::size_t stride = ceil_div(share_bytes, steps);
  for (std::size_t tile = 0, row = 0; tile < tiles; ++tile) {
    const std::size_t tile_rows = short_rows + (tile < tall_tiles ? 1 : 0);
    kTiles[tile_rows - 1](product, row, {product.next_block + tile * share_bytes, stride});
    row += tile_rows;
  }
}

}  // namespace dspark::native::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
