// The rough product of 2-bit weights, which only picks candidates. Compiled once per instruction set by kernels.cpp.
//
// It multiplies nothing. Two weights make an index into the 16 sums that their two inputs can give, and one shuffle
// looks up a whole vector of such bytes. That takes half the instructions of the 4-bit product.

// Highway's include guard, which opens once for each instruction set.
#if defined(DSPARK_NATIVE_MULTIPLY_INT2_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DSPARK_NATIVE_MULTIPLY_INT2_INL
#undef DSPARK_NATIVE_MULTIPLY_INT2_INL
#else
#define DSPARK_NATIVE_MULTIPLY_INT2_INL
#endif

#include "drafter/native/multiply_int4-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dspark::native::HWY_NAMESPACE {

inline constexpr std::size_t kInt2PanelWidth = 4 * kLanes;
static_assert(kRowPadding % kInt2PanelWidth == 0);
static_assert(4 * 2 * kTableMiddle <= 255, "four entries must add up within a byte");

using Unsigned = hn::RebindToUnsigned<Floats>;
/// Four bytes or two halves to a lane. No sum of them carries into its neighbour.
using Packed = hn::Vec<Unsigned>;

HWY_INLINE Packed look_up(const std::uint8_t* table, Packed indices) {
#if HWY_TARGET == HWY_SCALAR
  std::uint32_t entries = 0;
  for (int shift = 0; shift < 32; shift += 8) entries |= std::uint32_t{table[indices.raw >> shift & 15]} << shift;
  return Packed(entries);
#else
  const hn::Repartition<std::uint8_t, Floats> bytes;
  return hn::BitCast(Unsigned(), hn::TableLookupBytes(hn::LoadDup128(bytes, table), hn::BitCast(bytes, indices)));
#endif
}

/// As halves.
HWY_INLINE Packed odd_bytes(Packed bytes) {
#if HWY_TARGET == HWY_SCALAR
  return Packed(bytes.raw >> 8 & 0x00FF00FFU);
#else
  return hn::BitCast(Unsigned(), hn::ShiftRight<8>(hn::BitCast(hn::Repartition<std::uint16_t, Floats>(), bytes)));
#endif
}

template <std::size_t kRows>
DSPARK_KEEP_SUMS_IN_REGISTERS HWY_NOINLINE void multiply_int2_tile(const BlockProduct& product, std::size_t first_row) {
  const Unsigned d;
  const Rows input = {product.input[first_row], kTableBandWidth, kRows};
  // The sums of the odd bytes, and of all four as one number. Those of the even bytes follow from the two.
  Packed odd[kRows], all[kRows];
  HWY_UNROLL(8)
  for (std::size_t row = 0; row < kRows; ++row) odd[row] = all[row] = hn::Zero(d);
  const std::size_t weight_bytes = product.depth / 4 * kInt2PanelWidth;
  const auto* tables = reinterpret_cast<const std::uint8_t*>(input.data);
  for (std::size_t at = 0; at < weight_bytes; at += 2 * kInt2PanelWidth, tables += 4 * kTableBytes) {
    HWY_UNROLL(2)
    for (std::size_t line = 0; line < 2 * kInt2PanelWidth; line += kCacheLineBytes) {
      __builtin_prefetch(product.next_block + at + line, /*write=*/0, /*locality=*/2);
    }
    Packed indices[4];
    HWY_UNROLL(4)
    for (std::size_t pair = 0; pair < 4; ++pair) {
      const Packed both = hn::LoadU(d, reinterpret_cast<const std::uint32_t*>(product.block + at) + pair / 2 * kLanes);
      indices[pair] = (pair % 2 == 0 ? both : hn::ShiftRight<4>(both)) & hn::Set(d, 0x0F0F0F0FU);
    }
    HWY_UNROLL(8)
    for (std::size_t row = 0; row < kRows; ++row) {
      const auto entries = [&](std::size_t pair) HWY_ATTR {
        return look_up(tables + row * kTableBandWidth * sizeof(float) + pair * kTableBytes, indices[pair]);
      };
      const Packed sum = entries(0) + entries(1) + entries(2) + entries(3);
      all[row] += sum;
      odd[row] += odd_bytes(sum);
    }
  }

  const Floats f;
  const auto* const scales = reinterpret_cast<const float*>(product.block + weight_bytes);
  const Vector middles = hn::Set(f, static_cast<float>(product.depth * kTableMiddle) / 2);
  const Rows output = product.output.slice(first_row, kRows);
  HWY_UNROLL(8)
  for (std::size_t row = 0; row < kRows; ++row) {
    const Packed even = all[row] - hn::ShiftLeft<8>(odd[row]);
    HWY_UNROLL(4)
    for (std::size_t byte = 0; byte < 4; ++byte) {
      __builtin_prefetch(product.next_block + weight_bytes + byte * kLanes * sizeof(float), /*write=*/0,
                         /*locality=*/2);
      const Packed halves = byte % 2 == 0 ? even : odd[row];
      const Packed half = byte < 2 ? halves & hn::Set(d, 0xFFFFU) : hn::ShiftRight<16>(halves);
      const Vector sum =
          (hn::ConvertTo(f, hn::BitCast(Words(), half)) - middles) * hn::LoadU(f, scales + byte * kLanes);
      float* const to = output[row] + byte * kLanes;
      hn::StoreU(hn::MulAdd(sum, hn::Set(f, input[row][kTableScaleAt]), hn::LoadU(f, to)), f, to);
    }
  }
}

inline void multiply_int2(const BlockProduct& product) {
  static constexpr std::array kTiles = {multiply_int2_tile<1>, multiply_int2_tile<2>, multiply_int2_tile<3>,
                                        multiply_int2_tile<4>};
  for (std::size_t row = 0; row < product.input.count; row += kTiles.size()) {
    kTiles[std::min(kTiles.size(), product.input.count - row) - 1](product, row);
  }
}

inline void tabulate_for_int2(const float* from, std::size_t count, float* to) {
  std::array<float, kMaxDepth> inputs{};
  std::copy_n(from, count, inputs.begin());
  // The floor keeps the scale and its inverse normal numbers.
  float largest = 0x1p-100F;
  bool finite = true;
  for (std::size_t i = 0; i < kMaxDepth; i += 2) {
    const float reach = kInt2Levels.back() * (std::abs(inputs[i]) + std::abs(inputs[i + 1]));
    finite &= std::isfinite(reach);
    largest = std::max(largest, reach);
  }
  to[kTableScaleAt] = finite ? largest / kTableMiddle : std::numeric_limits<float>::quiet_NaN();
  auto* table = reinterpret_cast<std::uint8_t*>(to);
  for (std::size_t i = 0; finite && i < kMaxDepth; i += 2, table += kTableBytes) {
    const float first = inputs[i] * (kTableMiddle / largest), second = inputs[i + 1] * (kTableMiddle / largest);
    for (std::size_t index = 0; index < kTableBytes; ++index) {
      table[index] = static_cast<std::uint8_t>(kInt2Levels[index % 4] * first + kInt2Levels[index / 4] * second +
                                               (kTableMiddle + 0.5F));
    }
  }
}

}  // namespace dspark::native::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
