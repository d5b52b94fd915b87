// A position's keys and values come from its state and the token that *follows* it. So they are stale once that token
// changes, and the cache keeps every position's state to make them again.
#include <algorithm>

#include "drafter/native/network.hpp"

namespace dspark::native {
namespace {

std::int64_t first_new_position(const Entry& entry) { return entry.anchor_pos - entry.row_count; }

/// The position that goes with the anchor. A request without rows gets a blank state at the anchor's own.
std::int64_t newest_position(const Entry& entry) { return entry.anchor_pos - (entry.range.empty() ? 0 : 1); }

void store_states(Network& network, const Batch& batch) {
  const Rows states = network.layers.inputs();
  network.context.read(batch, states);
  std::size_t row = 0;
  for (const Entry& entry : batch.entries) {
    for (std::int64_t position = first_new_position(entry); position < entry.anchor_pos; ++position) {
      network.cache.store_state(entry.slot, position, states[row++]);
    }
  }
}

/// Each position that a new row follows, and then the newest one of each request that drafts. Gives the most drafts.
std::size_t list_stale_positions(Network& network, const Batch& batch) {
  network.places.clear();
  network.drafting.clear();
  std::size_t drafts = 0;
  for (std::size_t index = 0; index < batch.entries.size(); ++index) {
    const Entry& entry = batch.entries[index];
    if (batch.results.failed[index] != 0) continue;
    const std::int64_t first = std::max(entry.range.begin, first_new_position(entry) - 1);
    for (auto position = first; position < newest_position(entry); ++position)
      network.places.push_back({index, position});
    if (entry.wanted > 0) network.drafting.push_back(index);
    drafts = std::max<std::size_t>(drafts, entry.wanted);
  }
  for (const std::size_t index : network.drafting) {
    network.places.push_back({index, newest_position(batch.entries[index])});
  }
  return drafts;
}

void load_states(Network& network, const Batch& batch) {
  const Rows states = network.layers.residual();
  network.machine.for_each(states.count, [&](std::size_t row) {
    const Place& place = network.places[row];
    const Entry& entry = batch.entries[place.entry];
    if (entry.range.empty()) {
      std::fill_n(states[row], network.model.hidden, 0.0F);
    } else {
      network.cache.load_state(entry.slot, place.position, states[row]);
    }
  });
}

/// A new row's token, the anchor or a draft.
std::int32_t token_after(const Network& network, const Batch& batch, const Place& place) {
  const Entry& entry = batch.entries[place.entry];
  const std::int64_t drafts = place.position - newest_position(entry);
  if (drafts > 0) return batch.results.ids[place.entry * network.num_spec + static_cast<std::size_t>(drafts) - 1];
  if (drafts == 0) return entry.anchor_token;
  const auto row = static_cast<std::size_t>(place.position + 1 - first_new_position(entry));
  return batch.format.token_of(batch.rows, entry.first_row + row);
}

/// From the states, which are in the residual stream, to the first layer's inputs.
void join_tokens_and_states(Network& network, const Batch& batch) {
  const checkpoint::Model& model = network.model;
  const BackboneWeights& weights = network.weights.backbone;
  const Kernels& kernels = network.machine.kernels;
  const Rows states = network.layers.residual();
  const Rows joined = network.layers.inputs().slice(0, states.count);
  network.machine.for_each(states.count, [&](std::size_t row) {
    const Place& place = network.places[row];
    const auto token = static_cast<std::uint32_t>(token_after(network, batch, place));
    if (token >= model.vocab_size || (model.blanks_first_token && place.position == 0)) {
      std::fill_n(joined[row], model.hidden, 0.0F);
    } else {
      kernels.widen(weights.embedding.row(token), model.hidden, joined[row]);
      kernels.normalize(joined[row], weights.embedding_norm, model.norm_epsilon, joined[row]);
    }
    float* normed = joined[row] + model.hidden;
    kernels.normalize(states[row], weights.state_norm, model.norm_epsilon, normed);
    if (model.norm_before_residual) std::copy_n(normed, model.hidden, states[row]);
  });
  if (model.family != checkpoint::Family::mtp) return;
  weights.joiner.multiply(joined, states);
  network.layers.prepare(0);
}

void run_layers(Network& network, const Batch& batch) {
  join_tokens_and_states(network, batch);
  for (std::size_t layer = 0; layer < network.model.layers.size(); ++layer) {
    if (layer > 0) network.layers.prepare(layer);
    // Only the drafts read what the last layer gives.
    if (layer + 1 == network.model.layers.size()) network.layers.keep_last(network.drafting.size());
    network.layers.run(batch, layer);
  }
}

/// What the last pass left in the residual stream is the state of the next position.
void advance(Network& network) {
  std::vector<Place>& places = network.places;
  places.erase(places.begin(), places.end() - std::ssize(network.drafting));
  for (Place& place : places) ++place.position;
  network.layers.begin_pass(places, places.size());
  const Rows states = network.layers.residual();
  for (std::size_t row = 0; network.model.feeds_back_normed && row < states.count; ++row) {
    network.machine.kernels.normalize(states[row], network.weights.heads.final_norm, network.model.norm_epsilon,
                                      states[row]);
  }
}

}  // namespace

void draft_one_by_one(Network& network, const Batch& batch) {
  store_states(network, batch);
  const std::size_t drafts = list_stale_positions(network, batch);
  network.layers.begin_pass(network.places, network.places.size());
  load_states(network, batch);
  run_layers(network, batch);
  for (std::size_t draft = 0; draft < drafts; ++draft) {
    if (draft > 0) {
      advance(network);
      run_layers(network, batch);
    }
    network.heads.draft(batch, {network.drafting, network.layers.residual(), draft});
  }
}

}  // namespace dspark::native
