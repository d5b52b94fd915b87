// What the tools print. Text ends with a newline, and JSON is one line without.
#pragma once

#include "tools/baseline.hpp"
#include "tools/hammer.hpp"
#include "tools/probe.hpp"
#include "tools/serving.hpp"

namespace dspark::tools {

std::string to_text(const ProbeReport& report);
std::string to_text(const BenchReport& report, std::span<const Comparison> comparisons, bool with_histograms);
std::string to_text(const ServingReport& report);
std::string to_text(const HammerReport& report);

std::string to_json(const ProbeReport& report);
std::string to_json(const BenchReport& report, std::span<const Comparison> comparisons, bool with_samples);
std::string to_json(const ServingReport& report);
std::string to_json(const HammerReport& report);

}  // namespace dspark::tools
