#pragma once

#include <string_view>

#include "dspark/export.hpp"

namespace dspark {

/// What the library writes to standard error, for the whole process: "debug", "info" (the default), "warn", "error" or
/// "off". Throws ConfigError for any other.
DSPARK_EXPORT void set_log_level(std::string_view level);

}  // namespace dspark
