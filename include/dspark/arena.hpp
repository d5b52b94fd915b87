#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace dspark {

/// The memory that requests arrive in. Copies of this view share it, and it stays mapped while one exists.
struct Arena {
  std::span<std::byte> bytes;
  /// A memfd that another process can map. It is open for as long as the memory is mapped.
  int fd = -1;
  std::shared_ptr<void> owner;
};

}  // namespace dspark
