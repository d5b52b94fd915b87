#pragma once

#include <cstdint>

namespace dspark {

/// Tells, without a system call, whether this process is a forked copy of the one that made it.
class ForkGuard {
 public:
  [[nodiscard]] bool is_in_child() const { return forks_at_birth_ != forks(); }

 private:
  /// How many forks this process descends from, since the first call.
  static std::uint64_t forks();

  std::uint64_t forks_at_birth_ = forks();
};

}  // namespace dspark
