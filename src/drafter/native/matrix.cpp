#include "drafter/native/matrix.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace dspark::native {
namespace {

/// Enough that a slow thread does not hold up the rest, few enough that each streams for a good while.
constexpr std::size_t kTasksPerThread = 6;
/// Keeps a task's outputs in the cache while it goes through the bands.
constexpr std::size_t kMaxTaskOutputs = 1536;
/// Multiply-adds that take about as long as handing a task to another thread.
constexpr std::size_t kMinTaskWork = 1U << 16;

/// One output's weights within one band, padded with zeros.
using BandRow = std::array<std::uint16_t, kMaxDepth>;

struct Column {
  MutableBytes block;
  std::size_t index = 0;
  std::size_t panel_width = 0;
  std::size_t depth = 0;
};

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

  // Adding this rounds to a whole number and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float inverse_scale = 127 / from_bf16(largest);
  std::byte* values = &to.block[to.panel_width * sizeof(float) + 2 * to.index];
  for (std::size_t k = 0; k < to.depth; ++k) {
    const auto rounded = std::bit_cast<std::uint32_t>(from_bf16(weights[k]) * inverse_scale + kRounder);
    values[k / 2 * 2 * to.panel_width + k % 2] = static_cast<std::byte>(rounded & 0xFFU);
  }
}

}  // namespace

Matrix::Matrix(Machine& machine, WeightFormat format, std::span<const Tensor> parts, std::vector<float> bias)
    : machine_(&machine),
      format_(format),
      inputs_(parts.front().columns()),
      panel_width_(machine.kernels.panel_width),
      panels_(ceil_div(parts.size() * parts.front().rows(), panel_width_)),
      bands_(ceil_div(inputs_, kMaxDepth)),
      bias_(std::move(bias)) {
  // The kernel looks ahead by a whole block even where the next is a shallow one.
  const std::size_t lookahead_bytes = block_bytes(kMaxDepth);
  blocks_ =
      Buffer(panels_ * ((bands_ - 1) * block_bytes(kMaxDepth) + block_bytes(depth_of(bands_ - 1))) + lookahead_bytes);
  if (!bias_.empty()) bias_.resize(panels_ * panel_width_);

  machine.pool.run(panels_, [&](std::size_t panel, std::size_t /*thread*/) { pack(parts, panel); });
}

std::size_t Matrix::depth_of(std::size_t band) const {
  return std::min(kMaxDepth, round_up(inputs_ - band * kMaxDepth, kDepthStep));
}

std::size_t Matrix::block_bytes(std::size_t depth) const {
  return panel_width_ * (format_ == WeightFormat::bf16 ? depth * kBf16Bytes : sizeof(float) + depth);
}

std::byte* Matrix::block(std::size_t band, std::size_t panel) const {
  return blocks_.data() + band * panels_ * block_bytes(kMaxDepth) + panel * block_bytes(depth_of(band));
}

void Matrix::pack(std::span<const Tensor> parts, std::size_t panel) {
  const std::size_t part_rows = parts.front().rows();
  const auto pack_column = format_ == WeightFormat::bf16 ? pack_bf16 : pack_int8;
  for (std::size_t band = 0; band < bands_; ++band) {
    const std::size_t first_input = band * kMaxDepth;
    const std::size_t depth = depth_of(band);
    for (std::size_t column = 0; column < panel_width_; ++column) {
      const std::size_t output = panel * panel_width_ + column;
      BandRow weights{};
      if (output < parts.size() * part_rows) {
        std::memcpy(weights.data(), parts[output / part_rows].row(output % part_rows) + first_input * kBf16Bytes,
                    std::min(depth, inputs_ - first_input) * kBf16Bytes);
      }
      pack_column(weights, {{block(band, panel), block_bytes(depth)}, column, panel_width_, depth});
    }
  }
}

void Matrix::product(Rows input, Rows output, bool add) const {
  if (input.count == 0) return;
  if (format_ == WeightFormat::int8) input = round_input(input);
  const std::size_t outputs = panels_ * panel_width_;
  const std::size_t worthwhile = ceil_div(input.count * inputs_ * outputs, kMinTaskWork);
  const std::size_t wanted = std::min({panels_, worthwhile, machine_->pool.size() * kTasksPerThread});
  const std::size_t tasks = std::max(wanted, ceil_div(outputs, kMaxTaskOutputs));
  machine_->pool.run(tasks, [&](std::size_t task, std::size_t /*thread*/) {
    const Panels panels = {panels_ * task / tasks, panels_ * (task + 1) / tasks};
    start_outputs(panels, output, add);
    multiply_panels(panels, input, output);
  });
}

Rows Matrix::round_input(Rows input) const {
  const Rows rounded = machine_->rounded_input.first(input.count);
  machine_->pool.run(input.count, [&](std::size_t row, std::size_t /*thread*/) {
    for (std::size_t band = 0; band < bands_; ++band) {
      const std::size_t first = band * kMaxDepth;
      machine_->kernels.round_band(input[row] + first, std::min(kMaxDepth, inputs_ - first),
                                   rounded[row] + band * kRoundedBandWidth);
    }
  });
  return rounded;
}

void Matrix::start_outputs(Panels panels, Rows output, bool add) const {
  const std::size_t begin = panels.begin * panel_width_;
  const std::size_t end = panels.end * panel_width_;
  for (std::size_t row = 0; row < output.count; ++row) {
    float* values = output[row];
    if (!add) std::fill(values + begin, values + end, 0.0F);
    if (!bias_.empty()) std::transform(values + begin, values + end, &bias_[begin], values + begin, std::plus());
  }
}

/// Bands make the outer loop, so that many rows of input are fetched once for all the panels.
void Matrix::multiply_panels(Panels panels, Rows input, Rows output) const {
  const Kernels& kernels = machine_->kernels;
  const auto multiply_block = format_ == WeightFormat::bf16 ? kernels.multiply_bf16 : kernels.multiply_int8;
  const std::size_t band_width = format_ == WeightFormat::bf16 ? kMaxDepth : kRoundedBandWidth;
  for (std::size_t band = 0; band < bands_; ++band) {
    for (std::size_t panel = panels.begin; panel < panels.end; ++panel) {
      const std::byte* current = block(band, panel);
      const std::byte* next = panel + 1 < panels.end ? block(band, panel + 1)
                              : band + 1 < bands_    ? block(band + 1, panels.begin)
                                                     : current;
      multiply_block({current, next, depth_of(band), input.from_column(band * band_width),
                      output.from_column(panel * panel_width_)});
    }
  }
}

}  // namespace dspark::native
