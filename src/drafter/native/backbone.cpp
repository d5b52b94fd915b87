#include "drafter/native/backbone.hpp"

#include <algorithm>
#include <cmath>

namespace dspark::native {
namespace {

/// In float32 throughout, like the angles that the model was trained with.
std::vector<float> rope_frequencies(const checkpoint::Model& model) {
  std::vector<float> frequencies(model.head_dim / 2);
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = 1 / std::pow(model.rope_theta, static_cast<float>(2 * i) / static_cast<float>(model.head_dim));
    if (!model.rope_scales.empty()) frequencies[i] *= model.rope_scales[i];
  }
  return frequencies;
}

std::size_t max_context_rows(const Geometry& geometry) {
  return std::min<std::size_t>(geometry.max_rows, std::size_t{geometry.max_slots} * geometry.window);
}
std::size_t max_block_rows(const checkpoint::Model& model, const Geometry& geometry) {
  return geometry.max_slots * model.block_size;
}

bool has_plain_branches(const checkpoint::Model& model) { return model.conv_length == 0 && !model.output_norms; }
std::size_t max_branch_rows(const checkpoint::Model& model, const Geometry& geometry) {
  return has_plain_branches(model) ? 0 : max_block_rows(model, geometry);
}

}  // namespace

std::size_t max_step_rows(const checkpoint::Model& model, const Geometry& geometry) {
  return max_context_rows(geometry) + max_block_rows(model, geometry);
}

Backbone::Backbone(const checkpoint::Model& model, const Geometry& geometry, const BackboneWeights& weights,
                   KeyFormat key_format, Machine& machine)
    : model_(model),
      weights_(weights),
      machine_(machine),
      kernels_(machine.kernels),
      frequencies_(rope_frequencies(model)),
      ones_(model.head_dim, 1),
      cache_(model, geometry, key_format),
      taps_(max_context_rows(geometry), model.row_width()),
      projected_(max_context_rows(geometry), model.hidden),
      inputs_(max_step_rows(model, geometry), model.hidden),
      cos_sin_(max_step_rows(model, geometry), model.head_dim),
      keys_values_(max_step_rows(model, geometry), 2 * model.key_width()),
      residual_(max_block_rows(model, geometry), model.hidden),
      queries_(max_block_rows(model, geometry), model.query_width()),
      attended_(max_block_rows(model, geometry), model.query_width()),
      gate_up_(max_block_rows(model, geometry), 2 * model.intermediate),
      activated_(max_block_rows(model, geometry), model.intermediate),
      branch_inputs_(max_branch_rows(model, geometry), model.hidden),
      branch_outputs_(max_branch_rows(model, geometry), model.hidden),
      conv_additions_(max_branch_rows(model, geometry), model.conv_width()),
      attention_scratch_(machine.pool.size(), attention_scratch_floats(geometry.window + model.block_size,
                                                                       model.head_dim, kernels_.query_lanes)) {
  places_.reserve(max_step_rows(model, geometry));
  drafting_.reserve(geometry.max_slots);
}

Blocks Backbone::run(const Batch& batch, std::int64_t last_position) {
  begin_context(batch);
  begin_blocks(batch, last_position);
  compute_rope();
  for (std::size_t layer = 0; layer < model_.layers.size(); ++layer) {
    project_qkv(batch, layer);
    attend(batch, layer);
    feed_forward(weights_.layers[layer]);
  }
  return {drafting_, residual_.first(block_rows())};
}

/// Fills the context's part of `inputs_`, which every layer then reads unchanged.
void Backbone::begin_context(const Batch& batch) {
  places_.clear();
  for (std::size_t index = 0; index < batch.entries.size(); ++index) {
    const Entry& entry = batch.entries[index];
    for (std::uint32_t row = 0; row < entry.row_count; ++row) {
      places_.push_back(
          {index, entry.first_pos + row, batch.format.states_of(batch.rows, entry.first_row + row).data()});
    }
  }
  context_rows_ = places_.size();

  batch.format.states == RowFormat::States::taps ? project_rows() : take_projected_rows();
  for (const Place& place : places_) {
    if (!place.finite) batch.results.failed[place.entry] = 1;
  }
}

void Backbone::project_rows() {
  for_each(context_rows_,
           [&](std::size_t row) { kernels_.widen(places_[row].source, model_.row_width(), taps_[row]); });
  weights_.context.multiply(taps_.first(context_rows_), projected_.first(context_rows_));
  for_each(context_rows_, [&](std::size_t row) {
    places_[row].finite = kernels_.normalize(projected_[row], weights_.context_norm, model_.norm_epsilon, inputs_[row]);
  });
}

void Backbone::take_projected_rows() {
  for_each(context_rows_, [&](std::size_t row) {
    kernels_.widen(places_[row].source, model_.hidden, inputs_[row]);
    places_[row].finite = std::isfinite(kernels_.dot(inputs_[row], inputs_[row], model_.hidden));
  });
}

/// The whole block runs even for fewer drafts, because its rows see each other.
void Backbone::begin_blocks(const Batch& batch, std::int64_t last_position) {
  drafting_.clear();
  for (std::size_t index = 0; index < batch.entries.size(); ++index) {
    const Entry& entry = batch.entries[index];
    if (entry.wanted == 0 || batch.results.failed[index] != 0) continue;
    drafting_.push_back(index);
    for (std::uint32_t row = 0; row < model_.block_size; ++row) {
      const std::size_t token = row == 0 ? static_cast<std::size_t>(entry.anchor_token) : model_.mask_token;
      places_.push_back({index, std::min(entry.anchor_pos + row, last_position), weights_.embedding.row(token)});
    }
  }
  for_each(block_rows(), [&](std::size_t row) {
    kernels_.widen(places_[context_rows_ + row].source, model_.hidden, residual_[row]);
    multiply_each({residual_[row], model_.hidden}, model_.embedding_scale);
  });
}

void Backbone::compute_rope() {
  const std::size_t half = frequencies_.size();
  for_each(places_.size(), [&](std::size_t row) {
    for (std::size_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(places_[row].position) * frequencies_[i];
      cos_sin_[row][i] = model_.rope_amplitude * std::cos(angle);
      cos_sin_[row][half + i] = model_.rope_amplitude * std::sin(angle);
    }
  });
}

/// From the residual stream to the blocks' part of `inputs_`.
void Backbone::begin_branch(const BranchWeights& weights) {
  const Rows normalized = model_.conv_length > 0 ? branch_inputs_.first(block_rows()) : block_inputs();
  for_each(block_rows(), [&](std::size_t row) {
    kernels_.normalize(residual_[row], weights.input_norm, model_.norm_epsilon, normalized[row]);
  });
  if (model_.conv_length == 0) return;
  weights.conv_projection.multiply(normalized, conv_additions_.first(block_rows()));
  convolve(weights, 0, normalized, block_inputs());
}

/// From the results of attention or of the MLP back into the residual stream.
void Backbone::end_branch(const BranchWeights& weights, Rows results) {
  if (has_plain_branches(model_)) return weights.output.multiply_add(results, residual_.first(block_rows()));
  Rows outputs = branch_outputs_.first(block_rows());
  weights.output.multiply(results, outputs);
  if (model_.conv_length > 0) {
    convolve(weights, 1, outputs, branch_inputs_.first(block_rows()));
    outputs = branch_inputs_.first(block_rows());
  }
  for_each(block_rows(), [&](std::size_t row) {
    if (model_.output_norms) kernels_.normalize(outputs[row], weights.output_norm, model_.norm_epsilon, outputs[row]);
    std::transform(outputs[row], outputs[row] + model_.hidden, residual_[row], residual_[row], std::plus());
  });
}

/// Mixes each row with those before it in its own block.
void Backbone::convolve(const BranchWeights& weights, std::size_t side, Rows from, Rows to) {
  const std::size_t groups = model_.hidden / model_.conv_group;
  for_each(block_rows(), [&](std::size_t row) {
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

/// Makes the layer's queries, keys and values, and stores those of the context.
void Backbone::project_qkv(const Batch& batch, std::size_t layer) {
  const LayerWeights& weights = weights_.layers[layer];
  begin_branch(weights.attention);
  weights.key_value.multiply(inputs_.first(places_.size()), keys_values_.first(places_.size()));
  weights.query.multiply(block_inputs(), queries_.first(block_rows()));

  const std::size_t head_dim = model_.head_dim;
  for_each(places_.size(), [&](std::size_t row) {
    const auto normalize_and_rotate = [&](float* heads, std::size_t count, std::span<const float> norm) {
      for (float* head = heads; head < heads + count * head_dim; head += head_dim) {
        kernels_.normalize(head, norm, model_.norm_epsilon, head);
        kernels_.rotate(head, cos_sin_[row], head_dim / 2);
      }
    };
    normalize_and_rotate(keys_values_[row], model_.key_heads, weights.key_norm);
    for (std::size_t head = 0; model_.value_norm && head < model_.key_heads; ++head) {
      float* value = keys_values_[row] + model_.key_width() + head * head_dim;
      kernels_.normalize(value, ones_, model_.norm_epsilon, value);
    }
    if (row >= context_rows_) {
      normalize_and_rotate(queries_[row - context_rows_], model_.query_heads, weights.query_norm);
      return;
    }
    const Place& place = places_[row];
    for (std::size_t head = 0; head < model_.key_heads; ++head) {
      const float* key = keys_values_[row] + head * head_dim;
      cache_.store({batch.entries[place.entry].slot, layer, head}, place.position, key, key + model_.key_width());
    }
  });
}

void Backbone::attend(const Batch& batch, std::size_t layer) {
  const std::size_t size = model_.block_size;
  const std::size_t head_dim = model_.head_dim;
  const std::size_t heads_per_key = model_.query_heads / model_.key_heads;
  const std::size_t pieces = ceil_div(heads_per_key * size, kernels_.query_lanes);
  const std::size_t window = model_.layers[layer].sliding_window;
  // How many positions before the anchor the block's first row sees.
  const auto seen_positions =
      static_cast<std::int64_t>(window == 0 ? checkpoint::kMaxSize : window - (model_.window_moves ? 1 : 0));
  machine_.pool.run(drafting_.size() * model_.key_heads * pieces, [&](std::size_t task, std::size_t thread) {
    const std::size_t block = task / pieces / model_.key_heads;
    const std::size_t key_head = task / pieces % model_.key_heads;
    const std::size_t first_query = task % pieces * kernels_.query_lanes;
    const std::size_t column = key_head * heads_per_key * head_dim;
    const Entry& entry = batch.entries[drafting_[block]];
    const std::int64_t edge = entry.anchor_pos - seen_positions;
    const Range seen = {std::clamp(edge, entry.range.begin, entry.range.end), entry.range.end};
    const auto [older, newer] = cache_.read({entry.slot, layer, key_head}, seen);
    const Rows own_keys = keys_values_.slice(context_rows_ + block * size, size).from_column(key_head * head_dim);
    kernels_.attend({
        .queries = queries_.slice(block * size, size).from_column(column),
        .first_query = first_query,
        .query_count = std::min(kernels_.query_lanes, heads_per_key * size - first_query),
        .runs = {older, newer, KeyRun::of(own_keys, own_keys.from_column(model_.key_width()))},
        .head_dim = head_dim,
        .scratch = attention_scratch_[thread],
        .output = attended_.slice(block * size, size).from_column(column),
        .scale = model_.score_scale,
        .edge = edge - (entry.anchor_pos - static_cast<std::int64_t>(seen.size())),
        .edge_step = model_.window_moves ? 1 : 0,
        .causal = model_.layers[layer].causal,
    });
  });
  end_branch(weights_.layers[layer].attention, attended_.first(block_rows()));
}

void Backbone::feed_forward(const LayerWeights& weights) {
  begin_branch(weights.mlp);
  weights.gate_up.multiply(block_inputs(), gate_up_.first(block_rows()));
  const auto activate = model_.activation == checkpoint::Activation::silu ? kernels_.swiglu : kernels_.geglu;
  for_each(block_rows(), [&](std::size_t row) {
    activate(gate_up_[row], gate_up_[row] + model_.intermediate, model_.intermediate, activated_[row]);
  });
  end_branch(weights.mlp, activated_.first(block_rows()));
  for (std::size_t row = 0; row < block_rows(); ++row)
    multiply_each({residual_[row], model_.hidden}, weights.output_scale);
}

}  // namespace dspark::native
