#pragma once

#include <vector>

#include "drafter/native/context.hpp"
#include "drafter/native/heads.hpp"
#include "drafter/native/layers.hpp"

namespace dspark::native {

/// The parts that every kind of drafter is made of. They refer to each other, so it stays where it was made.
struct Network {
  Network(checkpoint::Model described, const Geometry& geometry, const Weights& loaded, KeyFormat key_format,
          Machine& runs_on)
      : model(std::move(described)),
        num_spec(geometry.num_spec),
        weights(loaded),
        machine(runs_on),
        cache(model, geometry, key_format),
        context(model, geometry, weights.backbone, machine),
        layers(model, geometry, weights.backbone, cache, machine),
        heads(model, geometry, weights.heads, machine) {
    places.reserve(max_pass_rows(model, geometry));
    drafting.reserve(geometry.max_slots);
  }
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  checkpoint::Model model;
  std::size_t num_spec;
  const Weights& weights;
  Machine& machine;
  KeyCache cache;
  Context context;
  Layers layers;
  Heads heads;

  /// Of the pass that is running.
  std::vector<Place> places;
  /// The indices of the batch's entries that get drafts.
  std::vector<std::size_t> drafting;
};

// Each stores the batch's rows, writes its results, and fails the entries whose numbers are not finite.

/// DSpark and DFlash: one pass gives all the drafts.
void draft_in_blocks(Network& network, const Batch& batch, std::int64_t last_position);
/// EAGLE-3 and MTP heads: each draft takes a pass, which reads the draft before it.
void draft_one_by_one(Network& network, const Batch& batch);

}  // namespace dspark::native
