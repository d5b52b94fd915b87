// Which of a folder's tensors belong to the drafter, and what they say about it that the config does not.
#pragma once

#include <map>
#include <string>

#include "drafter/checkpoint/config.hpp"
#include "drafter/checkpoint/folder.hpp"

namespace dspark::checkpoint {

/// By their usual names.
using Stored = std::map<std::string, Located>;

/// Of a drafter that lies inside its target, this opens only the shards that hold it and the target's two tables.
/// Throws ConfigError, as does the next.
Stored drafters_tensors(Folder& folder, const Config& config);

/// Gives the model the parts that are there if their tensors are.
void complete_from(const Stored& stored, Config& config);

}  // namespace dspark::checkpoint
