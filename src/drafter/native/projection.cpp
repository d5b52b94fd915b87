#include "drafter/native/projection.hpp"

#include <cmath>

namespace dspark::native {
namespace {

/// Beside this epsilon a mean square is lost in rounding, so a norm whose weight is its root changes nothing.
constexpr float kIdleNormEpsilon = 0x1p60F;

Tensor with_columns_scaled(const Tensor& matrix, std::span<const float> factors) {
  std::vector<std::uint16_t> values(matrix.values().size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = to_bf16(from_bf16(matrix.values()[i]) * factors[i % factors.size()]);
  }
  return {std::move(values), matrix.columns()};
}

}  // namespace

OfferedProjection::OfferedProjection(const checkpoint::Checkpoint& checkpoint)
    : epsilon_(checkpoint.model().norm_epsilon) {
  const checkpoint::Model& model = checkpoint.model();
  const auto read = [&](const char* name) { return read_tensor(checkpoint, name); };
  if (model.family == checkpoint::Family::block) {
    matrix_ = read("fc.weight");
    norm_ = read("hidden_norm.weight").to_floats();
  } else if (model.family == checkpoint::Family::eagle3 && model.row_norm == checkpoint::RowNorm::none) {
    matrix_ = read("fc.weight");
    epsilon_ = kIdleNormEpsilon;
    norm_.assign(model.hidden, std::sqrt(kIdleNormEpsilon));
  } else if (model.row_norm == checkpoint::RowNorm::whole && model.norm_before_residual) {
    // Only the state's direction is read, so the size of the row does not matter.
    matrix_ = with_columns_scaled(read("fc.weight"), read("input_norm.weight").to_floats());
    norm_.assign(model.hidden, 1);
  }
}

}  // namespace dspark::native
