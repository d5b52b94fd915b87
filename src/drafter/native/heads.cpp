#include "drafter/native/heads.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "dspark/sampler.hpp"

namespace dspark::native {
namespace {

using checkpoint::MarkovKind;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

/// The softmax of one logit.
float probability(std::span<const float> logits, std::int32_t index) {
  // Most logits lie so far below it that they add nothing.
  constexpr float kNegligible = -24;
  const float own = logits[static_cast<std::size_t>(index)];
  double sum = 0;
  for (const float logit : logits) {
    if (logit - own > kNegligible) sum += std::exp(logit - own);
  }
  return static_cast<float>(1 / sum);
}

}  // namespace

Heads::Heads(const checkpoint::Model& model, const Geometry& geometry, const HeadWeights& weights, Machine& machine)
    : model_(model),
      num_spec_(geometry.num_spec),
      drafts_per_pass_(std::min(num_spec_, model.block_size)),
      weights_(weights),
      machine_(machine),
      kernels_(machine.kernels),
      rescorer_(model, geometry.max_slots, weights, kernels_),
      selector_(model, geometry.max_slots, weights, kernels_),
      hidden_(drafts_per_pass_ * geometry.max_slots, model.hidden),
      logits_(drafts_per_pass_ * geometry.max_slots, model.draft_vocab_size),
      previous_tokens_(geometry.max_slots),
      previous_embedded_(geometry.max_slots, model.markov_rank),
      state_(geometry.max_slots, model.markov_rank),
      mixer_inputs_(geometry.max_slots, 2 * model.markov_rank + model.hidden),
      mixer_outputs_(geometry.max_slots, 3 * model.markov_rank),
      features_(geometry.max_slots, model.markov_rank) {}

void Heads::draft(const Batch& batch, const Blocks& blocks) {
  const std::size_t count = blocks.entries.size();
  std::size_t positions = 0;
  for (std::size_t block = 0; block < count; ++block) {
    const Entry& entry = batch.entries[blocks.entries[block]];
    positions = std::clamp<std::size_t>(entry.wanted, positions, drafts_per_pass_);
    previous_tokens_[block] = entry.anchor_token;
    std::fill_n(state_[block], model_.markov_rank, 0.0F);
  }

  compute_base_logits(blocks, positions);
  for (std::size_t position = 0; position < positions; ++position) {
    const Rows hidden = hidden_.slice(position * count, count);
    const Rows logits = logits_.slice(position * count, count);
    if (model_.markov != MarkovKind::none) add_markov_bias(hidden, logits);
    if (model_.selector_rank > 0) selector_.begin_position(hidden);
    machine_.pool.run(count, [&](std::size_t block, std::size_t /*thread*/) {
      const std::size_t entry = blocks.entries[block];
      const std::size_t draft = blocks.first_draft + position;
      if (draft >= batch.entries[entry].wanted || batch.results.failed[entry] != 0) return;
      const std::size_t at = entry * num_spec_ + draft;
      const std::span<float> scores(logits[block], model_.draft_vocab_size);
      rescorer_.rescore(block, hidden[block], markov_features()[block], scores);
      if (model_.selector_rank > 0) selector_.rescore(block, previous_tokens_[block], scores);
      const std::optional<std::int32_t> picked = pick(batch, entry, draft, scores);
      const float rating = confidence(hidden[block], previous_embedded_[block]);
      if (!picked || std::isnan(rating)) {
        batch.results.failed[entry] = 1;
        return;
      }
      batch.results.ids[at] = previous_tokens_[block] = token_of(*picked);
      batch.results.confidences[at] = model_.is_autoregressive() ? probability(scores, *picked) : rating;
    });
  }
}

void Heads::compute_base_logits(const Blocks& blocks, std::size_t positions) {
  const std::size_t count = blocks.entries.size();
  machine_.pool.run(positions * count, [&](std::size_t row, std::size_t /*thread*/) {
    const float* from = blocks.hidden[row % count * model_.block_size + model_.first_row + row / count];
    kernels_.normalize(from, weights_.final_norm, model_.norm_epsilon, hidden_[row]);
  });
  weights_.vocabulary.multiply(hidden_.first(positions * count), logits_.first(positions * count));
  if (model_.logit_scale == 1 && model_.logit_cap == 0) return;
  machine_.pool.run(positions * count, [&](std::size_t row, std::size_t /*thread*/) {
    const std::span<float> logits(logits_[row], model_.draft_vocab_size);
    multiply_each(logits, model_.logit_scale);
    if (model_.logit_cap > 0) kernels_.soft_cap(logits, model_.logit_cap);
  });
}

void Heads::add_markov_bias(Rows hidden, Rows logits) {
  for (std::size_t block = 0; block < hidden.count; ++block) {
    const std::byte* embedded = weights_.markov_embedding.row(static_cast<std::size_t>(previous_tokens_[block]));
    kernels_.widen(embedded, model_.markov_rank, previous_embedded_[block]);
  }
  if (model_.markov == MarkovKind::gated) gate_features(hidden);
  if (model_.markov == MarkovKind::rnn) recur_features(hidden);
  weights_.markov_output.multiply_add(markov_features().first(hidden.count), logits);
}

const RowBuffer& Heads::markov_features() const {
  return model_.markov == MarkovKind::vanilla ? previous_embedded_ : features_;
}

void Heads::gate_features(Rows hidden) {
  const std::size_t rank = model_.markov_rank;
  for (std::size_t block = 0; block < hidden.count; ++block) {
    float* next = std::copy_n(hidden[block], model_.hidden, mixer_inputs_[block]);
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
  const std::size_t rank = model_.markov_rank;
  for (std::size_t block = 0; block < hidden.count; ++block) {
    float* next = std::copy_n(state_[block], rank, mixer_inputs_[block]);
    next = std::copy_n(previous_embedded_[block], rank, next);
    std::copy_n(hidden[block], model_.hidden, next);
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
    const Draw draw = {entry.sampling_key, batch.step_id_of(entry_index),
                       entry.anchor_pos + static_cast<std::int64_t>(position)};
    const auto support = results.support.subspan(at * kSupportSize).first<kSupportSize>();
    const auto drawn = sample(logits, draw, support, results.q.subspan(at * kSupportSize).first<kSupportSize>());
    if (!drawn) return std::nullopt;
    for (std::int32_t& index : support) index = token_of(index);
    return drawn;
  }
  const BestLogit best = kernels_.best_logit(logits);
  if (!std::isfinite(best.margin)) return std::nullopt;
  if (batch.want_margins) results.margins[at] = best.margin;
  return best.id;
}

float Heads::confidence(const float* hidden, const float* previous_embedded) const {
  if (!model_.confidence_head) return 1;
  const float* weights = weights_.confidence.data();
  const std::size_t markov_width = weights_.confidence.size() - model_.hidden;
  return sigmoid(kernels_.dot(weights, hidden, model_.hidden) +
                 kernels_.dot(weights + model_.hidden, previous_embedded, markov_width) + weights_.confidence_bias);
}

}  // namespace dspark::native
