#include "worker/scheduling/cost_curve.hpp"

#include <algorithm>
#include <bit>

namespace dspark::worker {

int CostCurve::index_of(std::uint32_t size) { return 31 - std::countl_zero(size | 1); }

void CostCurve::record(std::uint32_t size, Duration took) {
  if (size == 0) return;
  const int index = index_of(size);
  const Point seen{static_cast<double>(size), static_cast<double>(took.count())};
  Point& point = points_[index];
  if (!knows(size) || seen.ns < point.ns / 4) {
    point = seen;
  } else {
    // A pause of the machine can make a batch slower by any amount, but nothing makes one faster by chance.
    point.size += (seen.size - point.size) / 4;
    point.ns += (std::min(seen.ns, 4 * point.ns) - point.ns) / 4;
  }
  known_ |= 1U << index;

  // A size that was once slow by chance would never be tried again, so each point also bounds the others.
  for (std::uint32_t others = known_ & ~(1U << index); others != 0; others &= others - 1) {
    Point& other = points_[std::countr_zero(others)];
    other.ns = other.size < point.size ? std::min(other.ns, point.ns)
                                       : std::clamp(other.ns, point.ns, 2 * point.ns * other.size / point.size);
  }
}

Duration CostCurve::predict(std::uint32_t size) const {
  if (known_ == 0 || size == 0) return guess_ * size;
  Point below;
  double ns_per_unit = -1;
  for (std::uint32_t rest = known_; rest != 0 && ns_per_unit < 0; rest &= rest - 1) {
    const Point& point = points_[std::countr_zero(rest)];
    if (point.size >= size) {
      ns_per_unit = std::max(0.0, (point.ns - below.ns) / (point.size - below.size));
    } else {
      below = point;
    }
  }
  // Far beyond what was measured, only proportion is a safe guess.
  constexpr int kFar = 8;
  if (ns_per_unit < 0 && size > kFar * below.size) ns_per_unit = below.ns / below.size;
  if (ns_per_unit < 0) {
    // Nearer to it, at least half of the largest batch's time is taken to grow with its size.
    const Point& first = points_[std::countr_zero(known_)];
    ns_per_unit = std::max(below.ns / below.size / 2, (below.ns - first.ns) / std::max(below.size - first.size, 1.0));
  }
  return Duration{static_cast<Duration::rep>(below.ns + ns_per_unit * (size - below.size))};
}

std::uint32_t CostCurve::largest_within(Duration time, std::uint32_t most) const {
  std::uint32_t fits = 0;
  for (std::uint32_t bit = std::bit_floor(most); bit != 0; bit /= 2) {
    if (fits + bit <= most && predict(fits + bit) <= time) fits += bit;
  }
  return fits;
}

}  // namespace dspark::worker
