// `key = value` lines, whose keys are the flags' names. docs/operations.md has the format.
#pragma once

#include <set>

#include "cli/flags.hpp"

namespace dspark::cli {

/// A key sets the flag of the first set that has one of its name.
using FlagSets = std::vector<const Flags*>;

/// Sets every flag that the file has, but those in `given`. Throws ConfigError with the file's name and the line.
void apply_config_file(const std::string& path, const FlagSets& flags, const std::set<const Flag*>& given);
/// The same for its contents.
void apply_config_text(std::string_view contents, const std::string& path, const FlagSets& flags,
                       const std::set<const Flag*>& given);

}  // namespace dspark::cli
