#include "base/fork_guard.hpp"

#include <pthread.h>

namespace dspark {

std::uint64_t ForkGuard::forks() {
  // It is written only in a new child, which has one thread.
  static std::uint64_t count = 0;
  [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count;
}

}  // namespace dspark
