#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "drafter/native/buffer.hpp"
#include "drafter/native/machine.hpp"
#include "drafter/native/packing.hpp"
#include "drafter/native/tensor.hpp"

namespace dspark::native {

/// A weight matrix, rearranged at load into the order in which a product reads it.
///
/// It is cut into *panels* of outputs, as wide as the kernel wants, and *bands* of `kMaxDepth` inputs. Where the two
/// cross is a block (see BlockProduct), which fits in the first-level cache. The blocks lie band by band.
class Matrix {
 public:
  Matrix() = default;
  /// Stacks the rows of `parts`, which all have one shape. `bias` is empty or has a value for every row.
  Matrix(Machine& machine, WeightFormat format, std::span<const Tensor> parts, std::vector<float> bias = {});

  /// `output = input × matrixᵀ + bias`, reading each weight once however many rows there are. Both are RowBuffers'.
  void multiply(Rows input, Rows output) const { product(input, output, /*add=*/false); }
  /// The same with `+=`.
  void multiply_add(Rows input, Rows output) const { product(input, output, /*add=*/true); }

 private:
  struct Panels {
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  [[nodiscard]] std::size_t depth_of(std::size_t band) const;
  [[nodiscard]] std::size_t block_bytes(std::size_t depth) const;
  [[nodiscard]] std::byte* block(std::size_t band, std::size_t panel) const;
  void pack(std::span<const Tensor> parts, std::size_t panel);
  void product(Rows input, Rows output, bool add) const;
  /// Gives the first band of every row. The other bands follow in the same way.
  [[nodiscard]] Rows round_input(Rows input) const;
  void start_outputs(Panels panels, Rows output, bool add) const;
  void multiply_panels(Panels panels, Rows input, Rows output) const;

  Machine* machine_ = nullptr;
  Packing packing_;
  std::size_t inputs_ = 0;
  std::size_t panel_width_ = 0;
  std::size_t panels_ = 0;
  std::size_t bands_ = 0;
  Buffer blocks_;
  std::vector<float> bias_;
};

}  // namespace dspark::native
