#include "drafter/native/layers.hpp"

#include <algorithm>
#include <cmath>

#include "drafter/native/context.hpp"

namespace dspark::native {
namespace {

/// In float32 throughout, like the angles that the model was trained with.
std::vector<float> rope_frequencies(const checkpoint::Model& model) {
  std::vector<float> frequencies(model.rotary_dim / 2);
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = 1 / std::pow(model.rope_theta, static_cast<float>(2 * i) / static_cast<float>(model.rotary_dim));
    if (!model.rope_scales.empty()) frequencies[i] *= model.rope_scales[i];
  }
  return frequencies;
}

std::size_t max_draft_rows(const checkpoint::Model& model, const Geometry& geometry) {
  return geometry.max_slots * model.block_size;
}
/// An autoregressive drafter's new rows are block rows too, except in its last layer.
std::size_t max_block_rows(const checkpoint::Model& model, const Geometry& geometry) {
  return model.is_autoregressive() && model.layers.size() > 1 ? max_pass_rows(model, geometry)
                                                              : max_draft_rows(model, geometry);
}

bool has_plain_branches(const checkpoint::Model& model) { return model.conv_length == 0 && !model.output_norms; }
std::size_t max_branch_rows(const checkpoint::Model& model, const Geometry& geometry) {
  return has_plain_branches(model) ? 0 : max_block_rows(model, geometry);
}

}  // namespace

std::size_t max_pass_rows(const checkpoint::Model& model, const Geometry& geometry) {
  return max_context_rows(geometry) + max_draft_rows(model, geometry);
}

Layers::Layers(const checkpoint::Model& model, const Geometry& geometry, const BackboneWeights& weights,
               KeyCache& cache, Machine& machine)
    : model_(model),
      weights_(weights),
      cache_(cache),
      machine_(machine),
      kernels_(machine.kernels),
      frequencies_(rope_frequencies(model)),
      ones_(model.head_dim, 1),
      max_rows_(max_pass_rows(model, geometry)),
      max_residual_rows_(model.is_autoregressive() ? max_rows_ : max_block_rows(model, geometry)),
      inputs_(max_rows_, (model.is_autoregressive() ? 2 : 1) * model.hidden),
      cos_sin_(max_rows_, model.rotary_dim),
      keys_values_(max_rows_, 2 * model.key_width()),
      residual_(max_residual_rows_, model.hidden),
      queries_(max_block_rows(model, geometry), (model.gates_attention ? 2 : 1) * model.query_width()),
      attended_(max_block_rows(model, geometry), model.query_width()),
      gate_up_(max_block_rows(model, geometry), 2 * model.intermediate),
      activated_(max_block_rows(model, geometry), model.intermediate),
      branch_inputs_(max_branch_rows(model, geometry), model.hidden),
      branch_outputs_(max_branch_rows(model, geometry), model.hidden),
      conv_additions_(max_branch_rows(model, geometry), model.conv_width()),
      attention_scratch_(machine.pool.size(), attention_scratch_floats(cache.cells() + model.block_size, model.head_dim,
                                                                       kernels_.query_lanes)) {}

void Layers::begin_pass(std::span<const Place> places, std::size_t block_rows) {
  places_ = places;
  block_rows_ = block_rows;
  const std::size_t half = frequencies_.size();
  machine_.for_each(places_.size(), [&](std::size_t row) {
    for (std::size_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(places_[row].position) * frequencies_[i];
      cos_sin_[row][i] = model_.rope_amplitude * std::cos(angle);
      cos_sin_[row][half + i] = model_.rope_amplitude * std::sin(angle);
    }
  });
}

void Layers::run(const Batch& batch, std::size_t layer) {
  project_qkv(batch, layer);
  attend(batch, layer);
  if (model_.gates_attention) gate_attention();
  end_branch(weights_.layers[layer].attention, attended_.first(block_rows_));
  feed_forward(weights_.layers[layer]);
}

/// From the residual stream to the blocks' part of `inputs_`.
void Layers::begin_branch(const BranchWeights& weights) {
  const Rows normalized = model_.conv_length > 0 ? branch_inputs_.first(block_rows_) : block_inputs();
  machine_.for_each(block_rows_, [&](std::size_t row) {
    kernels_.normalize(residual()[row], weights.input_norm, model_.norm_epsilon, normalized[row]);
  });
  if (model_.conv_length == 0) return;
  weights.conv_projection.multiply(normalized, conv_additions_.first(block_rows_));
  convolve(weights, 0, normalized, block_inputs());
}

/// From the results of attention or of the MLP back into the residual stream.
void Layers::end_branch(const BranchWeights& weights, Rows results) {
  if (has_plain_branches(model_)) return weights.output.multiply_add(results, residual());
  Rows outputs = branch_outputs_.first(block_rows_);
  weights.output.multiply(results, outputs);
  if (model_.conv_length > 0) {
    convolve(weights, 1, outputs, branch_inputs_.first(block_rows_));
    outputs = branch_inputs_.first(block_rows_);
  }
  machine_.for_each(block_rows_, [&](std::size_t row) {
    if (model_.output_norms) kernels_.normalize(outputs[row], weights.output_norm, model_.norm_epsilon, outputs[row]);
    std::transform(outputs[row], outputs[row] + model_.hidden, residual()[row], residual()[row], std::plus());
  });
}

/// Mixes each row with those before it in its own block.
void Layers::convolve(const BranchWeights& weights, std::size_t side, Rows from, Rows to) {
  const std::size_t groups = model_.hidden / model_.conv_group;
  machine_.for_each(block_rows_, [&](std::size_t row) {
    std::fill_n(to[row], model_.hidden, 0.0F);
    for (std::size_t back = 0; back < model_.conv_length && back <= row % model_.block_size; ++back) {
      const std::size_t kernel = side * model_.conv_length + back;
      const float* base = &weights.conv_base[kernel * model_.hidden];
      for (std::size_t group = 0; group < groups; ++group) {
        const float addition = conv_additions_[row][kernel * groups + group];
        for (std::size_t i = group * model_.conv_group; i < (group + 1) * model_.conv_group; ++i) {
          to[row][i] += (base[i] + addition) * from[row - back][i];
        }
      }
    }
  });
}

/// Makes the layer's queries, keys and values, and stores those that are cached.
void Layers::project_qkv(const Batch& batch, std::size_t layer) {
  const LayerWeights& weights = weights_.layers[layer];
  weights.key_value.multiply(inputs_.first(places_.size()), keys_values_.first(places_.size()));
  weights.query.multiply(block_inputs(), queries_.first(block_rows_));

  const std::size_t head_dim = model_.head_dim;
  machine_.for_each(places_.size(), [&](std::size_t row) {
    const auto normalize_and_rotate = [&](float* heads, std::size_t count, std::span<const float> norm) {
      for (float* head = heads; head < heads + count * head_dim; head += head_dim) {
        if (model_.head_norms) kernels_.normalize(head, norm, model_.norm_epsilon, head);
        kernels_.rotate(head, cos_sin_[row], frequencies_.size());
      }
    };
    normalize_and_rotate(keys_values_[row], model_.key_heads, weights.key_norm);
    for (std::size_t head = 0; model_.value_norm && head < model_.key_heads; ++head) {
      float* value = keys_values_[row] + model_.key_width() + head * head_dim;
      kernels_.normalize(value, ones_, model_.norm_epsilon, value);
    }
    if (row >= first_block_row()) {
      normalize_and_rotate(queries_[row - first_block_row()], model_.query_heads, weights.query_norm);
    }
    const Place& place = places_[row];
    for (std::size_t head = 0; place.is_cached && head < model_.key_heads; ++head) {
      const float* key = keys_values_[row] + head * head_dim;
      cache_.store({batch.entries[place.entry].slot, layer, head}, place.position, key, key + model_.key_width());
    }
  });
}

void Layers::attend(const Batch& batch, std::size_t layer) {
  const std::size_t size = model_.block_size;
  const std::size_t head_dim = model_.head_dim;
  const std::size_t heads_per_key = model_.query_heads / model_.key_heads;
  const std::size_t pieces = ceil_div(heads_per_key * size, kernels_.query_lanes);
  const std::size_t window = model_.layers[layer].sliding_window;
  // How many cached positions the block's first row sees, not counting drafts.
  const auto seen_positions =
      static_cast<std::int64_t>(window == 0 ? checkpoint::kMaxSize : window - (model_.window_moves ? 1 : 0));
  machine_.pool.run(block_rows_ / size * model_.key_heads * pieces, [&](std::size_t task, std::size_t thread) {
    const std::size_t block = task / pieces / model_.key_heads;
    const std::size_t key_head = task / pieces % model_.key_heads;
    const std::size_t first_query = task % pieces * kernels_.query_lanes;
    const std::size_t column = key_head * heads_per_key * head_dim;
    const std::size_t first_row = first_block_row() + block * size;
    const Place& place = places_[first_row];
    const Entry& entry = batch.entries[place.entry];
    const std::int64_t end = place.is_cached ? place.position + 1 : entry.anchor_pos;
    const std::int64_t edge = std::min(end, entry.anchor_pos) - seen_positions;
    const Range seen = {std::clamp(edge, entry.range.begin, end), end};
    const auto [older, newer] = cache_.read({entry.slot, layer, key_head}, seen);
    const Rows own_keys = keys_values_.slice(first_row, place.is_cached ? 0 : size).from_column(key_head * head_dim);
    kernels_.attend({
        .queries = queries_.slice(block * size, size).from_column(column),
        .first_query = first_query,
        .query_count = std::min(kernels_.query_lanes, heads_per_key * size - first_query),
        .runs = {older, newer, KeyRun::of(own_keys, own_keys.from_column(model_.key_width()))},
        .head_dim = head_dim,
        .scratch = attention_scratch_[thread],
        .output = attended_.slice(block * size, size).from_column(column),
        .scale = model_.score_scale,
        .edge = edge - seen.begin,
        .edge_step = model_.window_moves ? 1 : 0,
        .causal = model_.layers[layer].causal,
    });
  });
}

void Layers::gate_attention() {
  machine_.for_each(block_rows_, [&](std::size_t row) {
    const float* gates = queries_[row] + model_.query_width();
    for (std::size_t i = 0; i < model_.query_width(); ++i) attended_[row][i] /= 1 + std::exp(-gates[i]);
  });
}

void Layers::feed_forward(const LayerWeights& weights) {
  begin_branch(weights.mlp);
  weights.gate_up.multiply(block_inputs(), gate_up_.first(block_rows_));
  const auto activate = model_.activation == checkpoint::Activation::silu ? kernels_.swiglu : kernels_.geglu;
  machine_.for_each(block_rows_, [&](std::size_t row) {
    activate(gate_up_[row], gate_up_[row] + model_.intermediate, model_.intermediate, activated_[row]);
  });
  end_branch(weights.mlp, activated_.first(block_rows_));
  for (std::size_t row = 0; row < block_rows_; ++row)
    multiply_each({residual()[row], model_.hidden}, weights.output_scale);
}

}  // namespace dspark::native
