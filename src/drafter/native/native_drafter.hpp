// DeepSeek's DSpark model and its relatives, on the CPU.
#pragma once

#include <memory>
#include <string>

#include "drafter/checkpoint/checkpoint.hpp"
#include "dspark/drafter.hpp"
#include "protocol/spec_fields.hpp"

namespace dspark {

/// How the large matrices are held. With bf16 all arithmetic is float32. A product rounds its input to 16 bits with
/// int8, and to 8 bits with int4. int2 is no choice for a model: it is how int4 holds the heads that pick candidates.
enum class WeightFormat { bf16, int8, int4, int2 };

struct NativeOptions {
  checkpoint::Source source;
  PartialSpec given;
  /// The thread that calls `step` counts as one. 0 means the cores that this process may use.
  unsigned threads = 0;
  WeightFormat weights = WeightFormat::bf16;
  /// avx512, avx2, neon or baseline. Empty means the best that this CPU runs.
  std::string instruction_set;
};

/// Loads the checkpoint and starts the threads. Throws ConfigError to refuse the checkpoint or an option.
std::unique_ptr<Drafter> make_native_drafter(const NativeOptions& options);

}  // namespace dspark
