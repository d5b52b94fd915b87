#pragma once

#include <string>

#include "drafter/checkpoint/folder.hpp"

namespace dspark::cli {

/// `given`, or else $DSPARKD_PYTHON, or else python3.
std::string python_interpreter(const std::string& given);

/// Has that interpreter's dsparkd package fetch each file, so that the hub's own library keeps its cache and tokens.
checkpoint::Download download_with(std::string python);

}  // namespace dspark::cli
