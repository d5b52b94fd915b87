// `key = value` lines, whose keys are the flags' names. docs/operations.md has the format.
#pragma once

#include <set>

#include "cli/flags.hpp"

namespace dspark::cli {

/// Sets every flag that the file has, but those in `given`. Throws ConfigError with the file's name and the line.
void apply_config_file(const std::string& path, const Flags& flags, const std::set<const Flag*>& given);

}  // namespace dspark::cli
