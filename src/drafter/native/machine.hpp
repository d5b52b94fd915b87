#pragma once

#include "drafter/native/kernels.hpp"
#include "drafter/native/thread_pool.hpp"

namespace dspark::native {

/// What the model runs on.
struct Machine {
  Kernels kernels;
  ThreadPool pool;
  /// Scratch for integer products: as many rows as the tallest input, and the `rounded_width` of the widest.
  RowBuffer rounded_input;
};

}  // namespace dspark::native
