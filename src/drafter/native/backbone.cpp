#include "drafter/native/backbone.hpp"

#include <algorithm>
#include <cmath>

namespace dspark::native {
namespace {

/// In float32 throughout, like the angles that the model was trained with.
std::vector<float> rope_frequencies(const Config& config) {
  std::vector<float> frequencies(config.head_dim / 2);
  for (std::size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = 1 / std::pow(config.rope_theta, static_cast<float>(2 * i) / static_cast<float>(config.head_dim));
  }
  return frequencies;
}

std::size_t max_context_rows(const Geometry& geometry) {
  return std::min<std::size_t>(geometry.max_rows, std::size_t{geometry.max_slots} * geometry.window);
}
std::size_t max_block_rows(const Config& config, const Geometry& geometry) {
  return geometry.max_slots * config.block_size;
}

}  // namespace

std::size_t max_step_rows(const Config& config, const Geometry& geometry) {
  return max_context_rows(geometry) + max_block_rows(config, geometry);
}

Backbone::Backbone(const Config& config, const Geometry& geometry, const BackboneWeights& weights, Machine& machine)
    : config_(config),
      weights_(weights),
      machine_(machine),
      kernels_(machine.kernels),
      frequencies_(rope_frequencies(config)),
      cache_(config, geometry),
      taps_(max_context_rows(geometry), config.row_width()),
      projected_(max_context_rows(geometry), config.hidden),
      inputs_(max_step_rows(config, geometry), config.hidden),
      turns_(max_step_rows(config, geometry), config.head_dim),
      keys_values_(max_step_rows(config, geometry), 2 * config.key_width()),
      residual_(max_block_rows(config, geometry), config.hidden),
      queries_(max_block_rows(config, geometry), config.query_width()),
      attended_(max_block_rows(config, geometry), config.query_width()),
      gate_up_(max_block_rows(config, geometry), 2 * config.intermediate),
      activated_(max_block_rows(config, geometry), config.intermediate),
      scores_(machine.pool.size() * config.block_size, geometry.window + config.block_size) {
  places_.reserve(max_step_rows(config, geometry));
  drafting_.reserve(geometry.max_slots);
}

Blocks Backbone::run(const Batch& batch, std::int64_t last_position) {
  begin_context(batch);
  begin_blocks(batch, last_position);
  compute_turns();
  for (std::size_t layer = 0; layer < config_.layers; ++layer) {
    project(batch, layer);
    attend(batch, layer);
    feed_forward(weights_.layers[layer]);
  }
  return {drafting_, residual_.first(block_rows())};
}

/// Fills the context's part of `inputs_`, which every layer then reads unchanged.
void Backbone::begin_context(const Batch& batch) {
  const std::size_t row_bytes = config_.row_width() * kBf16Bytes;
  places_.clear();
  for (std::size_t index = 0; index < batch.entries.size(); ++index) {
    const Entry& entry = batch.entries[index];
    for (std::uint32_t row = 0; row < entry.row_count; ++row) {
      places_.push_back({index, entry.first_pos + row, &batch.rows[(entry.first_row + row) * row_bytes]});
    }
  }
  context_rows_ = places_.size();

  for_each(context_rows_,
           [&](std::size_t row) { kernels_.widen(places_[row].source, config_.row_width(), taps_[row]); });
  weights_.context.multiply(taps_.first(context_rows_), projected_.first(context_rows_));
  for_each(context_rows_, [&](std::size_t row) {
    places_[row].finite =
        kernels_.normalize(projected_[row], weights_.context_norm, config_.norm_epsilon, inputs_[row]);
  });
  for (const Place& place : places_) {
    if (!place.finite) batch.results.failed[place.entry] = 1;
  }
}

/// The whole block runs even for fewer drafts, because its rows see each other.
void Backbone::begin_blocks(const Batch& batch, std::int64_t last_position) {
  drafting_.clear();
  for (std::size_t index = 0; index < batch.entries.size(); ++index) {
    const Entry& entry = batch.entries[index];
    if (entry.wanted == 0 || batch.results.failed[index] != 0) continue;
    drafting_.push_back(index);
    for (std::uint32_t row = 0; row < config_.block_size; ++row) {
      const std::size_t token = row == 0 ? static_cast<std::size_t>(entry.anchor_token) : config_.mask_token;
      places_.push_back({index, std::min(entry.anchor_pos + row, last_position), weights_.embedding.row(token)});
    }
  }
  for_each(block_rows(), [&](std::size_t row) {
    kernels_.widen(places_[context_rows_ + row].source, config_.hidden, residual_[row]);
  });
}

void Backbone::compute_turns() {
  const std::size_t half = frequencies_.size();
  for_each(places_.size(), [&](std::size_t row) {
    for (std::size_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(places_[row].position) * frequencies_[i];
      turns_[row][i] = std::cos(angle);
      turns_[row][half + i] = std::sin(angle);
    }
  });
}

void Backbone::normalize_blocks(std::span<const float> weight) {
  for_each(block_rows(), [&](std::size_t row) {
    kernels_.normalize(residual_[row], weight, config_.norm_epsilon, inputs_[context_rows_ + row]);
  });
}

/// Makes the layer's queries, keys and values, and stores those of the context.
void Backbone::project(const Batch& batch, std::size_t layer) {
  const LayerWeights& weights = weights_.layers[layer];
  normalize_blocks(weights.input_norm);
  weights.key_value.multiply(inputs_.first(places_.size()), keys_values_.first(places_.size()));
  weights.query.multiply(block_inputs(), queries_.first(block_rows()));

  const std::size_t head_dim = config_.head_dim;
  for_each(places_.size(), [&](std::size_t row) {
    const auto normalize_and_rotate = [&](float* heads, std::size_t count, std::span<const float> norm) {
      for (float* head = heads; head < heads + count * head_dim; head += head_dim) {
        kernels_.normalize(head, norm, config_.norm_epsilon, head);
        kernels_.rotate(head, turns_[row], head_dim / 2);
      }
    };
    normalize_and_rotate(keys_values_[row], config_.key_heads, weights.key_norm);
    if (row >= context_rows_) {
      normalize_and_rotate(queries_[row - context_rows_], config_.query_heads, weights.query_norm);
      return;
    }
    const Place& place = places_[row];
    for (std::size_t head = 0; head < config_.key_heads; ++head) {
      const float* key = keys_values_[row] + head * head_dim;
      cache_.store({batch.entries[place.entry].slot, layer, head}, place.position, key, key + config_.key_width());
    }
  });
}

void Backbone::attend(const Batch& batch, std::size_t layer) {
  const std::size_t size = config_.block_size;
  const std::size_t head_dim = config_.head_dim;
  machine_.pool.run(drafting_.size() * config_.query_heads, [&](std::size_t task, std::size_t thread) {
    const std::size_t block = task / config_.query_heads;
    const std::size_t head = task % config_.query_heads;
    const std::size_t key_head = head / (config_.query_heads / config_.key_heads);
    const Entry& entry = batch.entries[drafting_[block]];
    const auto [older, newer] = cache_.read({entry.slot, layer, key_head}, entry.range);
    const Rows own_keys = keys_values_.slice(context_rows_ + block * size, size).from_column(key_head * head_dim);
    kernels_.attend({
        .queries = queries_.slice(block * size, size).from_column(head * head_dim),
        .runs = {older, newer, KeyRun{own_keys, own_keys.from_column(config_.key_width())}},
        .head_dim = head_dim,
        .scores = scores_.slice(thread * size, size),
        .output = attended_.slice(block * size, size).from_column(head * head_dim),
    });
  });
  weights_.layers[layer].attention_output.multiply_add(attended_.first(block_rows()), residual_.first(block_rows()));
}

void Backbone::feed_forward(const LayerWeights& weights) {
  normalize_blocks(weights.mlp_norm);
  weights.gate_up.multiply(block_inputs(), gate_up_.first(block_rows()));
  for_each(block_rows(), [&](std::size_t row) {
    kernels_.swiglu(gate_up_[row], gate_up_[row] + config_.intermediate, config_.intermediate, activated_[row]);
  });
  weights.down.multiply_add(activated_.first(block_rows()), residual_.first(block_rows()));
}

}  // namespace dspark::native
