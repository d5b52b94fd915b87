#pragma once

#include <array>
#include <cstddef>

namespace dspark::engine {

/// How long the target takes for a step, fitted to its recent steps: a curve in the tokens, plus a time per request.
///
/// The curve has no assumed shape. A dense model's is flat and then rises, and one with experts bends the other way. It
/// is piecewise linear, and bends only where the steps demand it. The fit minimises relative errors, so a step that was
/// slow for another reason, such as compiling a kernel, counts for little.
class StepCost {
 public:
  void add(double requests, double tokens, double seconds);
  [[nodiscard]] bool is_known() const { return steps_ > 0; }
  /// Positive, and never less for more tokens or requests.
  [[nodiscard]] double seconds(double requests, double tokens) const;

 private:
  /// At 1, √2, 2 and so on, up to 16,384 tokens.
  static constexpr std::size_t kKnots = 29;
  /// The curve's value at each knot, and then the time per request.
  using Vector = std::array<double, kKnots + 1>;
  using Matrix = std::array<Vector, kKnots + 1>;

  void fit(double requests, std::size_t last_knot);

  // The normal equations of the least squares, in which older steps fade.
  Matrix products_{};
  Vector targets_{};
  double weights_ = 0;
  double weighted_seconds_ = 0;
  std::size_t steps_ = 0;
  Vector fitted_{};
};

}  // namespace dspark::engine
