// The safetensors format: a u64 length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.hpp"

namespace dspark::native {

using Shape = std::vector<std::uint64_t>;

struct StoredTensor {
  std::string dtype;
  Shape shape;
  Bytes bytes;
};

using TensorTable = std::map<std::string, StoredTensor, std::less<>>;

/// Lists a file's tensors. Believes nothing: each one's size must follow from its type and shape, and together they
/// must cover the rest of the file exactly once. Throws ConfigError otherwise.
TensorTable parse_safetensors(Bytes file);

/// The files that a model.safetensors.index.json names, which all lie beside it. Throws ConfigError.
std::set<std::string> parse_shard_index(std::string_view text);

}  // namespace dspark::native
