#pragma once

#include "drafter/checkpoint/model.hpp"
#include "dspark/spec.hpp"

namespace dspark::checkpoint {

/// Where a drafter keeps its keys and values.
struct CacheRoom {
  /// What is free there once the weights are loaded.
  std::size_t bytes = 0;
  std::size_t position_bytes = 1;
};

/// What a worker offers for this model. The model fixes its shape, and the rest is as given or else by default. The
/// identity is left to the caller. Throws ConfigError if what is given does not fit.
Spec spec_for(const Model& model, const PartialSpec& given);

/// The same, but the slots, or else the window, are as many as the room holds unless they are given.
Spec spec_for(const Model& model, PartialSpec given, CacheRoom room);

}  // namespace dspark::checkpoint
