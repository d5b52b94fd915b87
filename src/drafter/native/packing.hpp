// How each format lays out a block of weights, and which kernels read it.
#pragma once

#include "drafter/native/kernels.hpp"
#include "drafter/native/native_drafter.hpp"

namespace dspark::native {

/// Adding this leaves the nearest integer in a float's low bits, which is far quicker than a call of `lrint`.
inline constexpr float kRounder = 0x1.8p23F;

/// One output's weights within one band, padded with zeros.
using BandRow = std::array<std::uint16_t, kMaxDepth>;

struct Column {
  MutableBytes block;
  std::size_t index = 0;
  std::size_t panel_width = 0;
  std::size_t depth = 0;
};

struct Packing {
  std::size_t panel_width = 0;
  /// A block's depth is a multiple of it.
  std::size_t depth_step = 0;
  std::size_t (*block_bytes)(std::size_t panel_width, std::size_t depth) = nullptr;
  void (*pack_column)(const BandRow& weights, const Column& to) = nullptr;
  /// Null if a product takes floats as they are.
  void (*round_band)(const float* from, std::size_t count, float* to) = nullptr;
  /// The floats that a band of a row takes after that.
  std::size_t band_width = 0;
  void (*multiply)(const BlockProduct&) = nullptr;
};

Packing packing_of(WeightFormat format, const Kernels& kernels);

}  // namespace dspark::native
