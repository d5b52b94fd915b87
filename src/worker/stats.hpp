#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "base/clock.hpp"
#include "worker/figures.hpp"

namespace dspark::worker {

/// Empty unless the text is a JSON object of at most 16 KiB.
nlohmann::json drafter_figures(std::string_view drafter_json);

/// The JSON object of STATS. The drafter's keys never replace the worker's.
std::string render_stats(const Figures& figures, std::string_view name, Duration uptime, std::string_view drafter_json);

}  // namespace dspark::worker
