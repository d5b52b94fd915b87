#include "tools/baseline.hpp"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "dspark/error.hpp"

namespace dspark::tools {
namespace {

using Json = nlohmann::ordered_json;

/// Two runs differ by more than the parts of one do, since threads and memory land elsewhere.
constexpr double kBetweenRunsRatio = 1.1;

/// Leaves out the samples, which may be millions, and anything deeper than a report goes.
Json read_report(const std::string& path) {
  constexpr int kMaxDepth = 5;
  std::ifstream file(path);
  if (!file) {
    throw ConfigError(fmt::format("cannot read {}: {}; give another --baseline", printable(path),
                                  std::generic_category().message(errno)));
  }
  return Json::parse(file, [](int depth, Json::parse_event_t event, const Json& parsed) {
    return depth <= kMaxDepth && !(event == Json::parse_event_t::key && parsed == "samples_us");
  });
}

void require_same_pace(const Json& settings, const BenchOptions& options) {
  const double cadence_ms = settings.at("cadence_ms");
  const bool open_loop = settings.at("open_loop");
  if (cadence_ms == in_ms(options.cadence) && open_loop == options.open_loop) return;
  throw ConfigError(fmt::format("the baseline's rounds were paced otherwise; give --cadence-ms {}, {} --open-loop",
                                cadence_ms, open_loop ? "with" : "without"));
}

}  // namespace

Baseline::Baseline(const std::string& path, const BenchOptions& options) try {
  const Json report = read_report(path);
  if (report.contains("settings")) require_same_pace(report["settings"], options);
  for (const Json& shape : report.at("shapes")) {
    Timed& timed = shapes_[shape.at("shape")];
    timed.row_bytes = shape.at("bytes");
    for (const auto& [name, fraction] : kJudgedQuantiles) {
      const double whole_run_us = shape.at("total_us").at(name);
      const Json::json_pointer highest(fmt::format("/range_us/{}/1", name));
      timed.quantiles[name] = {whole_run_us, shape.value(highest, whole_run_us)};
    }
  }
} catch (const Json::exception& error) {
  throw ConfigError(
      fmt::format("{} is no baseline ({}); give what `dsparkd bench --json` printed", printable(path), error.what()));
}

std::vector<Comparison> Baseline::compare(const BenchReport& report) const {
  std::vector<Comparison> comparisons;
  for (const BenchReport::Result& result : report.results) {
    const auto before = shapes_.find(result.shape.name());
    if (before == shapes_.end()) continue;
    if (before->second.row_bytes != result.row_bytes) {
      throw ConfigError(fmt::format("{} has {} bytes of rows, but had {} in the baseline; use the same geometry",
                                    result.shape.name(), result.row_bytes, before->second.row_bytes));
    }
    for (const auto& [name, fraction] : kJudgedQuantiles) {
      const Figure& figure = before->second.quantiles.at(name);
      const double best_part_us = quantile_range(result.samples, fraction).lowest_us;
      comparisons.push_back({result.shape, name, figure.whole_run_us, result.total.quantile_us(fraction),
                             best_part_us > kBetweenRunsRatio * figure.worst_part_us});
    }
  }
  if (comparisons.empty()) throw ConfigError("the baseline has none of these shapes; give the same --shapes");
  return comparisons;
}

}  // namespace dspark::tools
