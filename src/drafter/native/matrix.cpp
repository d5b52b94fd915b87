#include "drafter/native/matrix.hpp"

#include <algorithm>
#include <cstring>

namespace dspark::native {
namespace {

/// Enough that a slow thread does not hold up the rest, few enough that each streams for a good while.
constexpr std::size_t kTasksPerThread = 6;
/// Keeps a task's outputs in the cache while it goes through the bands.
constexpr std::size_t kMaxTaskOutputs = 1536;
/// Multiply-adds that take about as long as handing a task to another thread.
constexpr std::size_t kMinTaskWork = 1U << 16;

}  // namespace

Matrix::Matrix(Machine& machine, WeightFormat format, std::span<const Tensor> parts, std::vector<float> bias)
    : machine_(&machine),
      packing_(packing_of(format, machine.kernels)),
      inputs_(parts.front().columns()),
      panel_width_(packing_.panel_width),
      panels_(ceil_div(parts.size() * parts.front().rows(), panel_width_)),
      bands_(ceil_div(inputs_, kMaxDepth)),
      bias_(std::move(bias)) {
  // The kernel looks ahead by a whole block even where the next is a shallow one.
  const std::size_t lookahead_bytes = 2 * block_bytes(kMaxDepth);
  blocks_ =
      Buffer(panels_ * ((bands_ - 1) * block_bytes(kMaxDepth) + block_bytes(depth_of(bands_ - 1))) + lookahead_bytes);
  if (!bias_.empty()) bias_.resize(panels_ * panel_width_);

  machine.pool.run(panels_, [&](std::size_t panel, std::size_t /*thread*/) { pack(parts, panel); });
}

std::size_t Matrix::depth_of(std::size_t band) const {
  return std::min(kMaxDepth, round_up(inputs_ - band * kMaxDepth, packing_.depth_step));
}

std::size_t Matrix::block_bytes(std::size_t depth) const { return packing_.block_bytes(panel_width_, depth); }

std::byte* Matrix::block(std::size_t band, std::size_t panel) const {
  return blocks_.data() + band * panels_ * block_bytes(kMaxDepth) + panel * block_bytes(depth_of(band));
}

void Matrix::pack(std::span<const Tensor> parts, std::size_t panel) {
  const std::size_t part_rows = parts.front().rows();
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
      packing_.pack_column(weights, {{block(band, panel), block_bytes(depth)}, column, panel_width_, depth});
    }
  }
}

void Matrix::product(Rows input, Rows output, bool add) const {
  if (input.count == 0) return;
  if (packing_.round_band != nullptr) input = round_input(input);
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
  const Rows rounded = {machine_->rounded_input[0], packing_.band_width, input.count};
  machine_->pool.run(input.count, [&](std::size_t row, std::size_t /*thread*/) {
    for (std::size_t band = 0; band < bands_; ++band) {
      const std::size_t first = band * kMaxDepth;
      packing_.round_band(input[row] + first, std::min(kMaxDepth, inputs_ - first), rounded[band * input.count + row]);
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
  const std::size_t band_width = packing_.band_width * (packing_.round_band == nullptr ? 1 : input.count);
  for (std::size_t band = 0; band < bands_; ++band) {
    const std::size_t depth = depth_of(band);
    const std::size_t bytes = block_bytes(depth);
    const std::byte* current = block(band, panels.begin);
    for (std::size_t panel = panels.begin; panel < panels.end; ++panel, current += bytes) {
      const std::byte* next = panel + 1 < panels.end ? current + bytes
                              : band + 1 < bands_    ? block(band + 1, panels.begin)
                                                     : current;
      packing_.multiply(
          {current, next, depth, input.from_column(band * band_width), output.from_column(panel * panel_width_)});
    }
  }
}

}  // namespace dspark::native
