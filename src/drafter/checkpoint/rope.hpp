#pragma once

#include "drafter/checkpoint/packaging.hpp"

namespace dspark::checkpoint {

/// Sets the model's `rope_` fields, and `rotary_dim` unless it is set. It needs `head_dim` and `score_scale`.
void read_rope(const Keys& keys, const Packaging& packaging, Model& model);

}  // namespace dspark::checkpoint
