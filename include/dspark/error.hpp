#pragma once

#include <stdexcept>

#include "dspark/export.hpp"

namespace dspark {

/// A setting, a file or the machine rules out what was asked. The message names the cause and the fix.
class DSPARK_EXPORT ConfigError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller broke a rule of the interface. The call changed nothing.
class DSPARK_EXPORT UsageError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace dspark
