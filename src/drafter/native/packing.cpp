#include "drafter/native/packing.hpp"

#include <cmath>

#include "drafter/native/tensor.hpp"

namespace dspark::native {
namespace {

void pack_bf16(const BandRow& weights, const Column& to) {
  for (std::size_t k = 0; k < to.depth; k += 2) {
    store(to.block, (k / 2 * to.panel_width + to.index) * 2 * kBf16Bytes, std::array{weights[k], weights[k + 1]});
  }
}

/// Symmetric, with a scale for each output in each band, so that an outlier coarsens only its neighbours.
void pack_int8(const BandRow& weights, const Column& to) {
  // Magnitudes are ordered like their bits. The floor keeps the scale and its inverse normal numbers.
  std::uint16_t largest = 0x0800;
  for (const std::uint16_t weight : weights) largest = std::max<std::uint16_t>(largest, weight & 0x7FFFU);
  store(to.block, to.index * sizeof(float), from_bf16(largest) / 127);

  const float inverse_scale = 127 / from_bf16(largest);
  std::byte* values = &to.block[to.panel_width * sizeof(float) + 2 * to.index];
  for (std::size_t k = 0; k < to.depth; ++k) {
    const auto rounded = std::bit_cast<std::uint32_t>(from_bf16(weights[k]) * inverse_scale + kRounder);
    values[k / 2 * 2 * to.panel_width + k % 2] = static_cast<std::byte>(rounded & 0xFFU);
  }
}

using Group = std::array<float, kGroupDepth>;

/// From -8 to 7.
Group levels_of(const Group& weights, float step) {
  const float inverse_step = step == 0 ? 0 : 1 / step;
  Group levels;
  for (std::size_t k = 0; k < kGroupDepth; ++k) {
    const float level = weights[k] * inverse_step;
    const float above = level < -8 ? -8 : level;
    levels[k] = (above > 7 ? 7 : above) + kRounder - kRounder;
  }
  return levels;
}

/// The step that puts the largest weight at level -8, refitted to the levels that this gives by least squares.
float step_of(const Group& weights) {
  float extreme = 0;
  for (const float weight : weights) extreme = std::abs(weight) > std::abs(extreme) ? weight : extreme;
  if (std::abs(extreme) < 0x1p-100F) return 0;
  const Group levels = levels_of(weights, extreme / -8);
  // In four parts, so that the compiler may use vectors.
  std::array<float, 4> products{}, squares{};
  for (std::size_t k = 0; k < kGroupDepth; k += 4) {
    for (std::size_t part = 0; part < 4; ++part) {
      products[part] += levels[k + part] / 256 * weights[k + part];
      squares[part] += levels[k + part] / 256 * levels[k + part];
    }
  }
  return (products[0] + products[1] + products[2] + products[3]) / (squares[0] + squares[1] + squares[2] + squares[3]);
}

std::size_t int4_block_bytes(std::size_t panel_width, std::size_t depth) {
  // Rounded up for panels of two outputs, so that the next block is aligned.
  return round_up(panel_width * (depth / 2 + sizeof(float) + depth / kGroupDepth), sizeof(float));
}

/// Each group's step is a whole multiple of the band's scale, so that a product can sum a whole band in integers.
void pack_int4(const BandRow& weights, const Column& to) {
  std::array<Group, kMaxDepth / kGroupDepth> groups;
  std::array<float, groups.size()> steps{};
  float largest_step = 0x1p-100F;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    std::transform(&weights[group * kGroupDepth], &weights[group * kGroupDepth] + kGroupDepth, groups[group].begin(),
                   from_bf16);
    steps[group] = step_of(groups[group]);
    largest_step = std::max(largest_step, std::abs(steps[group]));
  }
  const float scale = largest_step / 127;
  const MutableBytes scales = to.block.subspan(to.panel_width * to.depth / 2);
  const MutableBytes factors = scales.subspan(to.panel_width * sizeof(float));
  store(scales, to.index * sizeof(float), scale);
  for (std::size_t group = 0; group < to.depth / kGroupDepth; ++group) {
    const float factor = steps[group] / scale + kRounder - kRounder;
    store(factors, group * to.panel_width + to.index, static_cast<std::int8_t>(factor));
    const Group levels = levels_of(groups[group], factor * scale);
    for (std::size_t first = 0; first < kGroupDepth; first += 8) {
      std::array<std::uint8_t, 4> bytes{};
      for (std::size_t k = 0; k < 4; ++k) {
        bytes[k] = static_cast<std::uint8_t>(levels[first + k] + 8 + 16 * (levels[first + 4 + k] + 8));
      }
      store(to.block, ((group * kGroupDepth + first) / 8 * to.panel_width + to.index) * 4, bytes);
    }
  }
}

/// The scale makes a row's product with itself come out right, since a token's logit is high where the input is like
/// its row.
void pack_int2(const BandRow& weights, const Column& to) {
  double squares = 0;
  for (const std::uint16_t weight : weights) squares += double{from_bf16(weight)} * from_bf16(weight);
  const double threshold = (kInt2Levels[2] + kInt2Levels[3]) / 2 * std::sqrt(squares / static_cast<double>(to.depth));
  const std::size_t lanes = to.panel_width / 4;
  double products = 0;
  for (std::size_t first = 0; first < to.depth; first += 4) {
    unsigned levels = 0;
    for (std::size_t k = 0; k < 4; ++k) {
      const double weight = from_bf16(weights[first + k]);
      const unsigned level = unsigned{weight > -threshold} + unsigned{weight > 0} + unsigned{weight > threshold};
      levels |= level << 2 * k;
      products += weight * kInt2Levels[level];
    }
    to.block[first / 4 * to.panel_width + to.index % lanes * 4 + to.index / lanes] = static_cast<std::byte>(levels);
  }
  store(to.block, to.depth / 4 * to.panel_width + to.index * sizeof(float),
        static_cast<float>(products > 0 ? squares / products : 0));
}

}  // namespace

Packing packing_of(WeightFormat format, const Kernels& kernels) {
  if (format == WeightFormat::int2) {
    return {kernels.int2_panel_width,
            8,
            [](std::size_t width, std::size_t depth) { return width * (sizeof(float) + depth / 4); },
            pack_int2,
            kernels.tabulate_for_int2,
            kTableBandWidth,
            kernels.multiply_int2};
  }
  if (format == WeightFormat::int4)
    return {kernels.int4_panel_width, kGroupDepth,       int4_block_bytes,     pack_int4,
            kernels.round_for_int4,   kRoundedBandWidth, kernels.multiply_int4};
  if (format == WeightFormat::int8) {
    return {kernels.panel_width,
            kDepthStep,
            [](std::size_t width, std::size_t depth) { return width * (sizeof(float) + depth); },
            pack_int8,
            kernels.round_for_int8,
            kRoundedBandWidth,
            kernels.multiply_int8};
  }
  return {kernels.panel_width,
          kDepthStep,
          [](std::size_t width, std::size_t depth) { return width * depth * kBf16Bytes; },
          pack_bf16,
          nullptr,
          kMaxDepth,
          kernels.multiply_bf16};
}

}  // namespace dspark::native
