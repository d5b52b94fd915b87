#include "tools/latency.hpp"

#include <algorithm>
#include <cmath>

namespace dspark::tools {
namespace {

/// 1, 1.5, 2, 3, 4, 6, ...
double bin_edge_us(int index) { return std::ldexp(index % 2 == 0 ? 1 : 1.5, index / 2); }

}  // namespace

Latency::Latency(std::vector<Duration> times) : sorted_(std::move(times)) { std::ranges::sort(sorted_); }

double Latency::quantile_us(double fraction) const {
  const auto rank = static_cast<std::size_t>(std::ceil(fraction * static_cast<double>(count())));
  return in_us(sorted_.at(std::max<std::size_t>(rank, 1) - 1));
}

std::vector<Latency::Bin> Latency::histogram() const {
  std::vector<Bin> bins;
  auto next = sorted_.begin();
  for (int index = 0; next != sorted_.end(); ++index) {
    const auto end = std::ranges::lower_bound(next, sorted_.end(), bin_edge_us(index), {}, in_us);
    if (end != sorted_.begin()) bins.push_back({bin_edge_us(index), static_cast<std::size_t>(end - next)});
    next = end;
  }
  return bins;
}

Latency::Range quantile_range(std::span<const Duration> in_order, double fraction) {
  const std::size_t parts = std::min<std::size_t>(5, in_order.size());
  const auto start_of = [&](std::size_t part) {
    return in_order.begin() + static_cast<std::ptrdiff_t>(part * in_order.size() / parts);
  };
  std::vector<double> quantiles_us;
  for (std::size_t part = 0; part < parts; ++part) {
    quantiles_us.push_back(Latency({start_of(part), start_of(part + 1)}).quantile_us(fraction));
  }
  return {std::ranges::min(quantiles_us), std::ranges::max(quantiles_us)};
}

}  // namespace dspark::tools
