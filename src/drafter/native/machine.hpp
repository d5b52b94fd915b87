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

  /// For work that needs no scratch of its thread's.
  template <typename Body>
  void for_each(std::size_t count, const Body& body) {
    pool.run(count, [&](std::size_t index, std::size_t /*thread*/) { body(index); });
  }
};

}  // namespace dspark::native
