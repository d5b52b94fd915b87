#pragma once

#include <vector>

#include "drafter/native/checkpoint.hpp"
#include "drafter/native/matrix.hpp"

namespace dspark::native {

struct LayerWeights {
  std::vector<float> input_norm;
  Matrix query;
  /// The keys' rows, then the values'.
  Matrix key_value;
  std::vector<float> query_norm;
  std::vector<float> key_norm;
  Matrix attention_output;
  std::vector<float> mlp_norm;
  /// The gate's rows, then those of the up projection.
  Matrix gate_up;
  Matrix down;
};

struct BackboneWeights {
  Tensor embedding;
  Matrix context;
  std::vector<float> context_norm;
  std::vector<LayerWeights> layers;
};

/// The parts of a head that the config leaves out are empty.
struct HeadWeights {
  std::vector<float> final_norm;
  Matrix vocabulary;
  Tensor markov_embedding;
  Matrix markov_output;
  /// The gated head's gate_proj, or the rnn head's joint_proj.
  Matrix markov_mixer;
  std::vector<float> confidence;
  float confidence_bias = 0;
};

struct Weights {
  BackboneWeights backbone;
  HeadWeights heads;
};

/// Throws ConfigError unless the checkpoint has exactly the tensors that its config calls for.
Weights load_weights(Checkpoint& checkpoint, Machine& machine, WeightFormat format);

}  // namespace dspark::native
