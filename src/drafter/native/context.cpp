#include "drafter/native/context.hpp"

#include <algorithm>
#include <cmath>

namespace dspark::native {
namespace {

bool projects_rows(const checkpoint::Model& model) { return model.family != checkpoint::Family::mtp; }

}  // namespace

std::size_t max_context_rows(const Geometry& geometry) {
  return std::min<std::size_t>(geometry.max_rows, std::size_t{geometry.max_slots} * geometry.window);
}

Context::Context(const checkpoint::Model& model, const Geometry& geometry, const BackboneWeights& weights,
                 Machine& machine)
    : model_(model),
      weights_(weights),
      machine_(machine),
      taps_(projects_rows(model) ? max_context_rows(geometry) : 0, model.row_width()),
      projected_(projects_rows(model) ? max_context_rows(geometry) : 0, model.hidden) {
  rows_.reserve(max_context_rows(geometry));
}

void Context::read(const Batch& batch, Rows to) {
  rows_.clear();
  for (std::size_t index = 0; index < batch.entries.size(); ++index) {
    const Entry& entry = batch.entries[index];
    for (std::uint32_t row = 0; row < entry.row_count; ++row) {
      rows_.push_back({index, batch.format.states_of(batch.rows, entry.first_row + row).data()});
    }
  }
  if (projects_rows(model_) && batch.format.states == RowFormat::States::taps) {
    project(to);
  } else {
    machine_.for_each(rows_.size(), [&](std::size_t row) {
      machine_.kernels.widen(rows_[row].states, model_.hidden, to[row]);
      rows_[row].finite = std::isfinite(machine_.kernels.dot(to[row], to[row], model_.hidden));
    });
  }
  for (const Row& row : rows_) {
    if (!row.finite) batch.results.failed[row.entry] = 1;
  }
}

void Context::project(Rows to) {
  const Kernels& kernels = machine_.kernels;
  machine_.for_each(rows_.size(), [&](std::size_t row) {
    float* part = taps_[row];
    kernels.widen(rows_[row].states, model_.row_width(), part);
    for (const std::vector<float>& norm : weights_.row_norms) {
      rows_[row].finite &= kernels.normalize(part, norm, model_.norm_epsilon, part);
      part += norm.size();
    }
  });
  weights_.context.multiply(taps_.first(rows_.size()), projected_.first(rows_.size()));
  machine_.for_each(rows_.size(), [&](std::size_t row) {
    const float* projected = projected_[row];
    rows_[row].finite &= std::isfinite(kernels.dot(projected, projected, model_.hidden));
    if (weights_.context_norm.empty()) {
      std::copy_n(projected, model_.hidden, to[row]);
    } else {
      kernels.normalize(projected, weights_.context_norm, model_.norm_epsilon, to[row]);
    }
  });
}

}  // namespace dspark::native
