#pragma once

#include <vector>

#include "drafter/checkpoint/checkpoint.hpp"
#include "drafter/native/matrix.hpp"

namespace dspark::native {

/// What surrounds attention, or the MLP. The parts that the model leaves out are empty.
struct BranchWeights {
  std::vector<float> input_norm;
  /// The convolutions' weights as [2 sides, conv_length, hidden], and the matrix that gives a row's additions to them.
  std::vector<float> conv_base;
  Matrix conv_projection;
  Matrix output;
  std::vector<float> output_norm;
};

struct LayerWeights {
  BranchWeights attention;
  /// The queries' rows, then those of any gates.
  Matrix query;
  /// The keys' rows, then the values'.
  Matrix key_value;
  std::vector<float> query_norm;
  std::vector<float> key_norm;
  BranchWeights mlp;
  /// The gate's rows, then those of the up projection.
  Matrix gate_up;
  float output_scale = 1;
};

/// The parts that the model leaves out are empty.
struct BackboneWeights {
  Tensor embedding;
  /// Of the equal parts that a row is cut into before it is projected.
  std::vector<std::vector<float>> row_norms;
  Matrix context;
  std::vector<float> context_norm;
  /// An autoregressive drafter joins a token's embedding and a state. An MTP head then shrinks the two to one.
  std::vector<float> embedding_norm;
  std::vector<float> state_norm;
  Matrix joiner;
  std::vector<LayerWeights> layers;
};

struct SelectorWeights {
  Tensor predecessors;
  Tensor successors;
  Matrix projection;
};

/// The parts of a head that the model leaves out are empty.
struct HeadWeights {
  std::vector<float> final_norm;
  Matrix vocabulary;
  /// The token that each logit stands for.
  std::vector<std::int32_t> tokens;
  SelectorWeights selector;
  Tensor markov_embedding;
  Matrix markov_output;
  /// With int4 weights, those two matrices again as the checkpoint has them.
  Tensor vocabulary_rows;
  Tensor markov_output_rows;
  /// The gated head's gate_proj, or the rnn head's joint_proj.
  Matrix markov_mixer;
  std::vector<float> confidence;
  float confidence_bias = 0;
};

struct Weights {
  HeadWeights heads;
  BackboneWeights backbone;
};

Weights load_weights(const checkpoint::Checkpoint& checkpoint, Machine& machine, WeightFormat format);

}  // namespace dspark::native
