#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace dspark::native {

enum class MarkovKind { none, vanilla, gated, rnn };

/// What a checkpoint's config.json says about the network.
struct Config {
  std::size_t hidden = 0;
  std::size_t intermediate = 0;
  std::size_t layers = 0;
  std::size_t query_heads = 0;
  std::size_t key_heads = 0;
  std::size_t head_dim = 0;
  std::size_t vocab_size = 0;
  std::size_t block_size = 0;
  std::size_t mask_token = 0;
  std::vector<std::int32_t> taps;
  float norm_epsilon = 0;
  float rope_theta = 0;
  bool attention_bias = false;
  MarkovKind markov = MarkovKind::none;
  std::size_t markov_rank = 0;
  bool confidence_head = false;
  bool confidence_reads_markov = false;

  [[nodiscard]] std::size_t row_width() const { return taps.size() * hidden; }
  [[nodiscard]] std::size_t query_width() const { return query_heads * head_dim; }
  [[nodiscard]] std::size_t key_width() const { return key_heads * head_dim; }
};

/// Throws ConfigError, naming the key, for whatever this drafter would not compute as the checkpoint means it.
Config parse_config(std::string_view text);

}  // namespace dspark::native
