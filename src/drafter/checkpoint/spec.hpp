#pragma once

#include "drafter/checkpoint/model.hpp"
#include "dspark/spec.hpp"

namespace dspark::checkpoint {

/// What a worker offers for this model. The model fixes its shape, and the rest is as given or else by default. The
/// identity is left to the caller. Throws ConfigError if what is given does not fit.
Spec spec_for(const Model& model, const PartialSpec& given);

}  // namespace dspark::checkpoint
