// The safetensors format: a u64 length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.hpp"

namespace dspark::checkpoint {

using Shape = std::vector<std::uint64_t>;

struct StoredTensor {
  std::string dtype;
  Shape shape;
  /// Where it lies in the file.
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

using TensorTable = std::map<std::string, StoredTensor, std::less<>>;

inline constexpr std::size_t kHeaderOffset = sizeof(std::uint64_t);

/// Where the tensors begin, from the file's first `kHeaderOffset` bytes. Throws ConfigError, as do the others.
std::size_t data_offset(Bytes start, std::uint64_t file_bytes);

/// Lists a file's tensors, from its bytes up to `data_offset`. Believes nothing: each one's size must follow from its
/// type and shape, and together they must cover the rest of the file exactly once.
TensorTable parse_safetensors(Bytes start, std::uint64_t file_bytes);

/// The file of each tensor in a model.safetensors.index.json. They all lie beside it.
std::map<std::string, std::string> parse_shard_index(std::string_view text);

}  // namespace dspark::checkpoint
