#pragma once

#include <map>

#include "tools/bench.hpp"

namespace dspark::tools {

/// The tail beyond these has too few rounds to judge by.
inline constexpr std::array<std::pair<const char*, double>, 2> kJudgedQuantiles = {{{"p50", 0.5}, {"p99", 0.99}}};

struct Comparison {
  Shape shape;
  const char* quantile = "";
  double before_us = 0;
  double now_us = 0;
  /// Even this run's best part was well above the baseline's worst.
  bool has_regressed = false;
};

/// An earlier run of `bench`, from its JSON.
class Baseline {
 public:
  /// Throws ConfigError if the file is no such report, or its rounds were paced otherwise than `options` say.
  Baseline(const std::string& path, const BenchOptions& options);

  /// For the shapes that both have. Throws ConfigError if there are none, or if their rows differ in size.
  [[nodiscard]] std::vector<Comparison> compare(const BenchReport& report) const;

 private:
  struct Figure {
    double whole_run_us = 0;
    double worst_part_us = 0;
  };
  struct Timed {
    std::size_t row_bytes = 0;
    std::map<std::string, Figure> quantiles;
  };

  std::map<std::string, Timed> shapes_;
};

}  // namespace dspark::tools
