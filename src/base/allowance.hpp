// What the machine and this process's cgroups, of version 1 or 2, allow it.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "base/clock.hpp"

namespace dspark {

struct MemoryRoom {
  std::size_t bytes = 0;
  /// What sets the limit, for messages.
  std::string_view owner;
};

/// How much more memory can be written before the kernel kills a process. The page cache counts as free.
MemoryRoom memory_room();

/// Of the pool of 2 MiB pages, which is set aside and so no part of that room.
std::size_t free_huge_pages();

/// In cores. Nothing unless it is less than the cores that this process may run on.
std::optional<double> cpu_quota();

/// How many threads can be busy at once: at least 1.
unsigned usable_cores();

/// `wanted`, or zero if so many polling threads would use up the CPU quota. The kernel would then stop the whole
/// process for tens of milliseconds, in the middle of a round.
Duration affordable_spin(Duration wanted, unsigned polling_threads);

}  // namespace dspark
