#pragma once

#include <vector>

#include "drafter/native/weights.hpp"
#include "dspark/drafter.hpp"

namespace dspark::native {

/// The most new rows in a step.
std::size_t max_context_rows(const Geometry& geometry);

/// Turns each new row of a step into one vector, unless the engine has done that, or a row is one already.
class Context {
 public:
  Context(const checkpoint::Model& model, const Geometry& geometry, const BackboneWeights& weights, Machine& machine);

  /// Fills a row of `to` for each, entry by entry, and fails the entries whose rows are not finite.
  void read(const Batch& batch, Rows to);

 private:
  struct Row {
    std::size_t entry = 0;
    const std::byte* states = nullptr;
    bool finite = true;
  };

  void project(Rows to);

  const checkpoint::Model& model_;
  const BackboneWeights& weights_;
  Machine& machine_;
  std::vector<Row> rows_;
  RowBuffer taps_;
  RowBuffer projected_;
};

}  // namespace dspark::native
