#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/clock.hpp"
#include "worker/figures.hpp"

namespace dspark::worker {

/// Empty unless the text is a JSON object of at most 16 KiB.
nlohmann::json drafter_figures(std::string_view drafter_json);

/// The JSON object of STATS. The drafter's keys never replace the worker's.
///
/// Whoever knows a session's id can draft from its rows, so `session` is given only in a reply to that session.
std::string render_stats(const Figures& figures, std::string_view name, Duration uptime, std::string_view drafter_json,
                         std::optional<std::uint32_t> session = {});

}  // namespace dspark::worker
