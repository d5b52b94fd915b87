#pragma once

#include "drafter/checkpoint/keys.hpp"

namespace dspark::checkpoint {

/// Sets the model's `rope_` fields. It needs `head_dim`. With `per_layer_type`, the settings of full layers count.
void read_rope(const Keys& keys, bool per_layer_type, Model& model);

}  // namespace dspark::checkpoint
