#pragma once

#include <string>

#include "worker/figures.hpp"

namespace dspark::ops {

/// The figures in Prometheus's text format.
std::string render_metrics(const worker::Figures& figures, bool ready, std::string_view drafter_json);

}  // namespace dspark::ops
