#include "engine/step_cost.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numbers>

namespace dspark::engine {
namespace {

/// In steps.
constexpr double kMemory = 256;
constexpr std::size_t kStepsPerFit = 4;
/// What these count for against one step: that the curve does not bend, that the time per request is what it was, and
/// that the curve starts flat. The last only settles what a single kind of step leaves open.
constexpr double kStraightness = 0.02, kSteadiness = 0.01, kFlatness = 0.001;

struct Term {
  std::size_t index;
  double factor;
};

double tokens_at(std::size_t knot) {
  return static_cast<double>(std::size_t{1} << knot / 2) * (knot % 2 == 1 ? std::numbers::sqrt2 : 1);
}

/// The two knots around so many tokens, with their shares. Beyond the last knot the curve goes straight on.
std::array<Term, 2> knots_around(double tokens, std::size_t knots) {
  const std::size_t low = std::min(static_cast<std::size_t>(2 * std::log2(std::max(tokens, 1.0))), knots - 2);
  const double share = (tokens - tokens_at(low)) / (tokens_at(low + 1) - tokens_at(low));
  return {{{low, 1 - share}, {low + 1, share}}};
}

/// Adds the wish that the terms sum to `value`.
template <typename Matrix, typename Vector>
void add_equation(Matrix& products, Vector& targets, std::initializer_list<Term> terms, double value, double weight) {
  for (const Term& row : terms) {
    targets[row.index] += weight * row.factor * value;
    for (const Term& column : terms) products[row.index][column.index] += weight * row.factor * column.factor;
  }
}

/// Gaussian elimination, which needs no pivoting for a positive definite matrix. `values` becomes the solution.
template <typename Matrix, typename Vector>
void solve(Matrix& matrix, Vector& values) {
  const std::size_t size = values.size();
  for (std::size_t pivot = 0; pivot < size; ++pivot) {
    for (std::size_t row = pivot + 1; row < size; ++row) {
      if (matrix[row][pivot] == 0) continue;
      const double factor = matrix[row][pivot] / matrix[pivot][pivot];
      for (std::size_t column = pivot; column < size; ++column) matrix[row][column] -= factor * matrix[pivot][column];
      values[row] -= factor * values[pivot];
    }
  }
  for (std::size_t row = size; row-- > 0;) {
    for (std::size_t column = row + 1; column < size; ++column) values[row] -= matrix[row][column] * values[column];
    values[row] /= matrix[row][row];
  }
}

}  // namespace

void StepCost::add(double requests, double tokens, double seconds) {
  const double weight = 1 / (seconds * seconds);
  const auto [low, high] = knots_around(tokens, kKnots);
  add_equation(products_, targets_, {low, high, {kKnots, requests}}, seconds, weight);
  weights_ += weight;
  weighted_seconds_ += weight * seconds;
  if (++steps_ < 4 * kStepsPerFit || steps_ % kStepsPerFit == 0) fit(requests, low.index);
}

void StepCost::fit(double requests, std::size_t last_knot) {
  constexpr double kKept = 1 - kStepsPerFit / kMemory;
  // Sums that have faded away would go on as denormal numbers, which are slow.
  const auto fade = [](double& sum) { sum = std::abs(sum) < 1e-100 ? 0 : sum * kKept; };
  for (Vector& row : products_) std::ranges::for_each(row, fade);
  std::ranges::for_each(targets_, fade);
  fade(weights_);
  fade(weighted_seconds_);

  Matrix products = products_;
  Vector solution = targets_;
  const double unit = std::pow(weights_ / weighted_seconds_, 2);
  for (std::size_t knot = 1; knot + 1 < kKnots; ++knot) {
    const double before = tokens_at(knot) / (tokens_at(knot) - tokens_at(knot - 1));
    const double after = tokens_at(knot) / (tokens_at(knot + 1) - tokens_at(knot));
    add_equation(products, solution, {{knot - 1, before}, {knot, -before - after}, {knot + 1, after}}, 0,
                 kStraightness * unit);
  }
  add_equation(products, solution, {{0, -1}, {1, 1}}, 0, kFlatness * unit);
  add_equation(products, solution, {{kKnots, requests}}, fitted_[kKnots] * requests, kSteadiness * unit);
  solve(products, solution);

  // Noise can tilt the curve downwards. It is surest at the last step, so it is mended from there outwards.
  const double negative_part = std::min(solution[kKnots], 0.0);
  solution[kKnots] -= negative_part;
  for (std::size_t knot = 0; knot < kKnots; ++knot) solution[knot] += negative_part * requests;
  for (std::size_t knot = last_knot + 1; knot < kKnots; ++knot) {
    solution[knot] = std::max(solution[knot], solution[knot - 1]);
  }
  for (std::size_t knot = last_knot; knot-- > 0;) solution[knot] = std::min(solution[knot], solution[knot + 1]);
  fitted_ = solution;
}

double StepCost::seconds(double requests, double tokens) const {
  if (!is_known()) return 1;
  const auto [low, high] = knots_around(tokens, kKnots);
  const double curve = low.factor * fitted_[low.index] + high.factor * fitted_[high.index];
  // Far from any step that was seen, a straight line can pass below zero.
  return std::max(curve + fitted_[kKnots] * requests, 0.1 * weighted_seconds_ / weights_);
}

}  // namespace dspark::engine
