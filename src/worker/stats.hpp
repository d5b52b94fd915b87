#pragma once

#include <string>

#include "base/clock.hpp"
#include "worker/figures.hpp"

namespace dspark::worker {

/// The JSON object of STATS. The drafter's keys never replace the worker's, and are left out unless they are a JSON
/// object of at most 16 KiB.
std::string render_stats(const Figures& figures, std::string_view name, Duration uptime, std::string_view drafter_json);

}  // namespace dspark::worker
