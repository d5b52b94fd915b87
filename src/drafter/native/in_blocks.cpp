#include <algorithm>

#include "drafter/native/network.hpp"

namespace dspark::native {
namespace {

/// The new rows, and then the blocks. A whole block runs even for fewer drafts, because its rows see each other.
void list_rows_and_blocks(Network& network, const Batch& batch, std::int64_t last_position) {
  network.places.clear();
  network.drafting.clear();
  for (std::size_t index = 0; index < batch.entries.size(); ++index) {
    const Entry& entry = batch.entries[index];
    for (std::uint32_t row = 0; row < entry.row_count; ++row) network.places.push_back({index, entry.first_pos + row});
    if (entry.wanted > 0 && batch.results.failed[index] == 0) network.drafting.push_back(index);
  }
  for (const std::size_t index : network.drafting) {
    for (std::uint32_t row = 0; row < network.model.block_size; ++row) {
      network.places.push_back({index, std::min(batch.entries[index].anchor_pos + row, last_position), false});
    }
  }
}

/// A block is its anchor, and then masks.
void embed_blocks(Network& network, const Batch& batch) {
  const checkpoint::Model& model = network.model;
  const Rows residual = network.layers.residual();
  network.machine.for_each(residual.count, [&](std::size_t row) {
    const auto anchor = static_cast<std::size_t>(batch.entries[network.drafting[row / model.block_size]].anchor_token);
    const std::size_t token = row % model.block_size == 0 ? anchor : model.mask_token;
    network.machine.kernels.widen(network.weights.backbone.embedding.row(token), model.hidden, residual[row]);
    multiply_each({residual[row], model.hidden}, model.embedding_scale);
  });
}

}  // namespace

void draft_in_blocks(Network& network, const Batch& batch, std::int64_t last_position) {
  Layers& layers = network.layers;
  // Every layer reads the new rows' inputs unchanged.
  network.context.read(batch, layers.inputs());
  list_rows_and_blocks(network, batch, last_position);
  layers.begin_pass(network.places, network.drafting.size() * network.model.block_size);
  embed_blocks(network, batch);
  for (std::size_t layer = 0; layer < network.model.layers.size(); ++layer) {
    layers.prepare(layer);
    layers.run(batch, layer);
  }
  network.heads.draft(batch, {network.drafting, layers.residual()});
}

}  // namespace dspark::native
