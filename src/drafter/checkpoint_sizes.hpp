#pragma once

#include "dspark/spec.hpp"

namespace dspark {

/// `model` with its window, slots and rows chosen for a checkpoint: as given, or else by default. Both real drafters
/// use it. Throws ConfigError if the result is not valid.
Geometry with_checkpoint_sizes(Geometry model, const PartialSpec& given);

}  // namespace dspark
