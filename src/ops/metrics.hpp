#pragma once

#include <string>

#include "worker/stats.hpp"

namespace dspark::ops {

/// The figures in Prometheus's text format.
std::string render_metrics(const worker::Figures& figures, bool ready, const worker::DrafterReport& drafter);

}  // namespace dspark::ops
