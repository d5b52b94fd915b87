#pragma once

#include <vector>

#include "drafter/native/tensor.hpp"
#include "dspark/drafter.hpp"

namespace dspark::native {

/// The drafter's first step on a row, as engines fetch it. Empty if the protocol's formula cannot give that step.
class OfferedProjection {
 public:
  explicit OfferedProjection(const checkpoint::Checkpoint& checkpoint);

  [[nodiscard]] Projection view() const { return {epsilon_, norm_, matrix_.values()}; }

 private:
  float epsilon_;
  std::vector<float> norm_;
  Tensor matrix_;
};

}  // namespace dspark::native
