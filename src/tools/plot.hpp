#pragma once

#include "tools/bench.hpp"

namespace dspark::tools {

/// An SVG of each shape's total time by percentile. Both axes are logarithmic, so that the tail has room.
std::string plot(const BenchReport& report);

}  // namespace dspark::tools
