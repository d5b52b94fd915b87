#pragma once

#include <cstddef>

namespace dspark::native {

/// Does `count` float32 multiply-adds in the widest registers that this CPU has, and touches no memory.
float multiply_adds(std::size_t count, float seed);

}  // namespace dspark::native
