#include "drafter/native/heads.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "dspark/sampler.hpp"

namespace dspark::native {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

Heads::Heads(const Config& config, const Geometry& geometry, const HeadWeights& weights, Machine& machine)
    : config_(config),
      num_spec_(geometry.num_spec),
      weights_(weights),
      machine_(machine),
      kernels_(machine.kernels),
      hidden_(num_spec_ * geometry.max_slots, config.hidden),
      logits_(num_spec_ * geometry.max_slots, config.vocab_size),
      previous_tokens_(geometry.max_slots),
      previous_embedded_(geometry.max_slots, config.markov_rank),
      state_(geometry.max_slots, config.markov_rank),
      mixer_inputs_(geometry.max_slots, 2 * config.markov_rank + config.hidden),
      mixer_outputs_(geometry.max_slots, 3 * config.markov_rank),
      features_(geometry.max_slots, config.markov_rank) {}

void Heads::draft(const Batch& batch, const Blocks& blocks) {
  const std::size_t count = blocks.entries.size();
  std::size_t positions = 0;
  for (std::size_t block = 0; block < count; ++block) {
    const Entry& entry = batch.entries[blocks.entries[block]];
    positions = std::max<std::size_t>(positions, entry.wanted);
    previous_tokens_[block] = entry.anchor_token;
    std::fill_n(state_[block], config_.markov_rank, 0.0F);
  }

  machine_.pool.run(positions * count, [&](std::size_t row, std::size_t /*thread*/) {
    const float* from = blocks.hidden[row % count * config_.block_size + row / count];
    kernels_.normalize(from, weights_.final_norm, config_.norm_epsilon, hidden_[row]);
  });
  weights_.vocabulary.multiply(hidden_.first(positions * count), logits_.first(positions * count));

  for (std::size_t position = 0; position < positions; ++position) {
    const Rows hidden = hidden_.slice(position * count, count);
    const Rows logits = logits_.slice(position * count, count);
    if (config_.markov != MarkovKind::none) add_markov_bias(hidden, logits);
    machine_.pool.run(count, [&](std::size_t block, std::size_t /*thread*/) {
      const std::size_t entry = blocks.entries[block];
      if (position >= batch.entries[entry].wanted || batch.results.failed[entry] != 0) return;
      const std::size_t at = entry * num_spec_ + position;
      const std::optional<std::int32_t> token = pick(batch, entry, position, {logits[block], config_.vocab_size});
      const float rating = confidence(hidden[block], previous_embedded_[block]);
      if (!token || std::isnan(rating)) {
        batch.results.failed[entry] = 1;
        return;
      }
      batch.results.ids[at] = previous_tokens_[block] = *token;
      batch.results.confidences[at] = rating;
    });
  }
}

void Heads::add_markov_bias(Rows hidden, Rows logits) {
  for (std::size_t block = 0; block < hidden.count; ++block) {
    const std::byte* embedded = weights_.markov_embedding.row(static_cast<std::size_t>(previous_tokens_[block]));
    kernels_.widen(embedded, config_.markov_rank, previous_embedded_[block]);
  }
  if (config_.markov == MarkovKind::gated) gate_features(hidden);
  if (config_.markov == MarkovKind::rnn) recur_features(hidden);
  const RowBuffer& features = config_.markov == MarkovKind::vanilla ? previous_embedded_ : features_;
  weights_.markov_output.multiply_add(features.first(hidden.count), logits);
}

void Heads::gate_features(Rows hidden) {
  const std::size_t rank = config_.markov_rank;
  for (std::size_t block = 0; block < hidden.count; ++block) {
    float* next = std::copy_n(hidden[block], config_.hidden, mixer_inputs_[block]);
    std::copy_n(previous_embedded_[block], rank, next);
  }
  weights_.markov_mixer.multiply(mixer_inputs_.first(hidden.count), mixer_outputs_.first(hidden.count));
  for (std::size_t block = 0; block < hidden.count; ++block) {
    for (std::size_t i = 0; i < rank; ++i) {
      features_[block][i] = sigmoid(mixer_outputs_[block][i]) * previous_embedded_[block][i];
    }
  }
}

void Heads::recur_features(Rows hidden) {
  const std::size_t rank = config_.markov_rank;
  for (std::size_t block = 0; block < hidden.count; ++block) {
    float* next = std::copy_n(state_[block], rank, mixer_inputs_[block]);
    next = std::copy_n(previous_embedded_[block], rank, next);
    std::copy_n(hidden[block], config_.hidden, next);
  }
  weights_.markov_mixer.multiply(mixer_inputs_.first(hidden.count), mixer_outputs_.first(hidden.count));
  for (std::size_t block = 0; block < hidden.count; ++block) {
    const float* mixed = mixer_outputs_[block];
    for (std::size_t i = 0; i < rank; ++i) {
      const float keep = sigmoid(mixed[i]);
      state_[block][i] = keep * state_[block][i] + (1 - keep) * std::tanh(mixed[rank + i]);
      features_[block][i] = std::tanh(mixed[2 * rank + i]);
    }
  }
}

std::optional<std::int32_t> Heads::pick(const Batch& batch, std::size_t entry_index, std::size_t position,
                                        std::span<const float> logits) const {
  const Entry& entry = batch.entries[entry_index];
  const Results& results = batch.results;
  const std::size_t at = entry_index * num_spec_ + position;
  if (entry.sample != 0) {
    const Draw draw = {entry.sampling_key, batch.step_id, entry.anchor_pos + static_cast<std::int64_t>(position)};
    return sample(logits, draw, results.support.subspan(at * kSupportSize).first<kSupportSize>(),
                  results.q.subspan(at * kSupportSize).first<kSupportSize>());
  }
  const BestLogit best = kernels_.best_logit(logits);
  if (!std::isfinite(best.margin)) return std::nullopt;
  if (batch.want_margins) results.margins[at] = best.margin;
  return best.id;
}

float Heads::confidence(const float* hidden, const float* previous_embedded) const {
  if (!config_.confidence_head) return 1;
  const float* weights = weights_.confidence.data();
  const std::size_t markov_width = weights_.confidence.size() - config_.hidden;
  return sigmoid(kernels_.dot(weights, hidden, config_.hidden) +
                 kernels_.dot(weights + config_.hidden, previous_embedded, markov_width) + weights_.confidence_bias);
}

}  // namespace dspark::native
