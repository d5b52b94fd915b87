#pragma once

#include "drafter/native/kernels.hpp"
#include "drafter/native/thread_pool.hpp"

namespace dspark::native {

/// What the model runs on.
struct Machine {
  Kernels kernels;
  ThreadPool pool;
};

}  // namespace dspark::native
