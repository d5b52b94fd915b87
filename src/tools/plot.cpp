#include "tools/plot.hpp"

#include <fmt/format.h>

#include <cmath>

namespace dspark::tools {
namespace {

constexpr double kLeft = 70, kRight = 620, kTop = 20, kBottom = 360;
constexpr std::array kPercentiles = {"0", "90", "99", "99.9", "99.99"};
constexpr double kMostNines = kPercentiles.size() - 1;
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"};

/// p99.9 has three nines.
double x_of(double nines) { return std::lerp(kLeft, kRight, nines / kMostNines); }

struct TimeAxis {
  /// In powers of ten of a microsecond.
  int lowest = 0;
  int highest = 1;

  [[nodiscard]] double y_of(double power) const {
    return std::lerp(kBottom, kTop, (std::max<double>(power, lowest) - lowest) / (highest - lowest));
  }
};

TimeAxis axis_for(const BenchReport& report) {
  double least_us = std::numeric_limits<double>::max();
  double most_us = 1;
  for (const BenchReport::Result& result : report.results) {
    least_us = std::min(least_us, result.total.quantile_us(0));
    most_us = std::max(most_us, result.total.quantile_us(1));
  }
  return {static_cast<int>(std::log10(std::max(least_us, 1.0))), static_cast<int>(std::log10(most_us)) + 1};
}

std::string label(double x, double y, std::string_view anchor, std::string_view text, const char* colour = "black") {
  return fmt::format(R"(<text x="{:.0f}" y="{:.0f}" text-anchor="{}" fill="{}">{}</text>)", x, y, anchor, colour, text);
}

std::string grid(const TimeAxis& axis) {
  std::string svg;
  for (std::size_t nines = 0; nines < kPercentiles.size(); ++nines) {
    const double x = x_of(static_cast<double>(nines));
    svg += fmt::format(R"(<path d="M{:.0f} {}V{}" stroke="#ddd"/>)", x, kTop, kBottom);
    svg += label(x, kBottom + 18, "middle", fmt::format("p{}", kPercentiles.at(nines)));
  }
  for (int power = axis.lowest; power <= axis.highest; ++power) {
    svg += fmt::format(R"(<path d="M{} {:.0f}H{}" stroke="#ddd"/>)", kLeft, axis.y_of(power), kRight);
    const char* unit = std::array{"us", "ms", "s"}.at(static_cast<std::size_t>(std::min(power / 3, 2)));
    const double value = std::pow(10, power - 3 * std::min(power / 3, 2));
    svg += label(kLeft - 8, axis.y_of(power) + 4, "end", fmt::format("{:.0f} {}", value, unit));
  }
  return svg;
}

/// It ends where the rounds run out.
std::string curve(const Latency& latency, const TimeAxis& axis, const char* colour) {
  constexpr int kSegments = 100;
  const double last_nines = std::min(kMostNines, std::log10(static_cast<double>(latency.count())));
  std::string points;
  for (int i = 0; i <= kSegments; ++i) {
    const double nines = last_nines * i / kSegments;
    const double time_us = latency.quantile_us(1 - std::pow(10, -nines));
    points += fmt::format("{:.1f},{:.1f} ", x_of(nines), axis.y_of(std::log10(time_us)));
  }
  return fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="2"/>)", points, colour);
}

}  // namespace

std::string plot(const BenchReport& report) {
  const TimeAxis axis = axis_for(report);
  std::string svg = R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 410" font-family="sans-serif" )"
                    R"(font-size="13"><rect width="720" height="410" fill="white"/>)";
  svg += grid(axis);
  svg += label(x_of(kMostNines / 2), kBottom + 40, "middle",
               fmt::format("A round's total time over {}://, by percentile", to_string(report.scheme)));
  for (std::size_t i = 0; i < report.results.size(); ++i) {
    const char* colour = kColours.at(i % kColours.size());
    svg += curve(report.results[i].total, axis, colour);
    svg += label(kRight + 14, kTop + 18 * static_cast<double>(i + 1), "start", report.results[i].shape.name(), colour);
  }
  return svg + "</svg>\n";
}

}  // namespace dspark::tools
