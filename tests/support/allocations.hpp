// Counts calls to operator new. Link `test_allocations` to have it replaced.
#pragma once

#include <cstdint>

namespace dspark::test {

/// How many allocations the calling thread has made so far.
std::uint64_t allocations_on_this_thread();

}  // namespace dspark::test
