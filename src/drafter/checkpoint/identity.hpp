#pragma once

#include <span>
#include <string>

#include "drafter/checkpoint/file.hpp"
#include "dspark/spec.hpp"

namespace dspark::checkpoint {

/// Some bytes of a file, and the name under which they count.
struct Extent {
  std::string name;
  const File* file = nullptr;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// The protocol's digest. Logs its progress if it takes a while.
Identity digest(std::span<const Extent> extents);

}  // namespace dspark::checkpoint
