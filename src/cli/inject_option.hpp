#pragma once

#include <string_view>

#include "dspark/faults.hpp"

namespace dspark::cli {

inline constexpr std::string_view kFaultForms =
    "delay=MS, status=NAME[:once], hello-status=NAME[:once], entry=NAME[@SLOT][:once] or drop[:once]";

/// Adds one value of --inject to `faults`. Throws ConfigError.
void add_fault(std::string_view text, Faults& faults);

}  // namespace dspark::cli
