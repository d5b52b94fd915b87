// The kernels against plain double arithmetic, at sizes that leave every vector, panel and band ragged.
#include "drafter/native/kernels.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "drafter/native/key_cache.hpp"
#include "drafter/native/matrix.hpp"

namespace dspark::native {
namespace {

constexpr std::array kFormats = {WeightFormat::bf16, WeightFormat::int8, WeightFormat::int4, WeightFormat::int2};

class KernelsTest : public testing::TestWithParam<Kernels> {
 protected:
  RowBuffer random_rows(std::size_t rows, std::size_t width) {
    RowBuffer buffer(rows, width);
    for (std::size_t row = 0; row < rows; ++row) std::generate_n(buffer[row], width, [&] { return random(); });
    return buffer;
  }

  std::vector<float> random_vector(std::size_t size) {
    std::vector<float> values(size);
    std::generate(values.begin(), values.end(), [&] { return random(); });
    return values;
  }

  /// In [-1, 1].
  Tensor random_tensor(std::size_t rows, std::size_t columns) {
    std::vector<std::uint16_t> values(rows * columns);
    for (std::uint16_t& value : values) value = to_bf16(random());
    return {std::move(values), columns};
  }

  Machine machine_{GetParam(), ThreadPool(3), RowBuffer(40, rounded_width(1024, kTableBandWidth))};
  const Kernels& kernels_ = machine_.kernels;

 private:
  float random() { return std::uniform_real_distribution<float>(-1, 1)(engine_); }

  std::mt19937 engine_{7};
};

double exact_dot(const float* a, const float* b, std::size_t count) {
  double sum = 0;
  for (std::size_t i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

TEST_P(KernelsTest, ProductsMatchDoubleArithmetic) {
  constexpr std::size_t kRows = 11;
  constexpr std::size_t kPartRows = 53;
  for (const WeightFormat format : kFormats) {
    for (const std::size_t inputs : {1U, 3U, 255U, 256U, 257U, 770U}) {
      const std::array parts = {random_tensor(kPartRows, inputs), random_tensor(kPartRows, inputs)};
      const std::vector<float> bias = random_vector(2 * kPartRows);
      const Matrix matrix(machine_, format, parts, bias);
      const RowBuffer input = random_rows(kRows, inputs);
      const RowBuffer once = random_rows(kRows, 2 * kPartRows);
      const RowBuffer twice = random_rows(kRows, 2 * kPartRows);
      matrix.multiply(input.first(kRows), once.first(kRows));
      matrix.multiply(input.first(kRows), twice.first(kRows));
      matrix.multiply_add(input.first(kRows), twice.first(kRows));

      // An int8 weight is off by about 1/254 and an int4 one by 1/14, evenly spread: six standard deviations of the
      // sum.
      const double tolerance =
          std::sqrt(inputs) * std::array{1e-6, 2.0 / 254, 2.0 / 14, 0.8}.at(static_cast<int>(format));
      const std::array weights = {parts[0].to_floats(), parts[1].to_floats()};
      for (std::size_t row = 0; row < kRows; ++row) {
        for (std::size_t output = 0; output < 2 * kPartRows; ++output) {
          const float* weight_row = &weights.at(output / kPartRows)[output % kPartRows * inputs];
          const double expected = exact_dot(weight_row, input[row], inputs) + bias[output];
          ASSERT_NEAR(once[row][output], expected, tolerance) << inputs << " inputs";
          ASSERT_NEAR(twice[row][output], 2 * expected, 2 * tolerance) << inputs << " inputs";
        }
      }
    }
  }
}

TEST_P(KernelsTest, ARowsProductIsTheSameInAnyCompany) {
  constexpr std::size_t kRows = 37;
  constexpr std::size_t kInputs = 601;
  constexpr std::size_t kOutputs = 200;
  const RowBuffer input = random_rows(kRows, kInputs);
  for (const WeightFormat format : kFormats) {
    const Matrix matrix(machine_, format, std::array{random_tensor(kOutputs, kInputs)});
    const RowBuffer alone(kRows, kOutputs);
    for (std::size_t row = 0; row < kRows; ++row) matrix.multiply(input.slice(row, 1), alone.slice(row, 1));
    for (std::size_t count = 2; count <= kRows; ++count) {
      const RowBuffer together(count, kOutputs);
      matrix.multiply(input.first(count), together.first(count));
      for (std::size_t row = 0; row < count; ++row) {
        ASSERT_TRUE(std::equal(alone[row], alone[row] + kOutputs, together[row])) << row << " of " << count;
      }
    }
  }
}

TEST_P(KernelsTest, AnInt8OutlierSparesOtherBandsAndZerosStayZeros) {
  constexpr std::size_t kInputs = 2 * kMaxDepth;
  std::vector<std::uint16_t> weights(2 * kInputs);
  weights[0] = to_bf16(1000);
  weights[kMaxDepth] = to_bf16(0.125F);
  const Matrix matrix(machine_, WeightFormat::int8, std::array{Tensor(weights, kInputs)});
  const RowBuffer input(1, kInputs);
  const RowBuffer output(1, 2);
  input[0][kMaxDepth] = 1;
  matrix.multiply(input.first(1), output.first(1));
  EXPECT_FLOAT_EQ(output[0][0], 0.125F);
  EXPECT_EQ(output[0][1], 0);
}

TEST_P(KernelsTest, Int4IsExactForWeightsAndInputsOnItsGrid) {
  constexpr std::size_t kInputs = kMaxDepth + 2 * kGroupDepth, kOutputs = 50, kRows = 3;
  std::mt19937 engine(3);
  std::vector<std::uint16_t> weights(kOutputs * kInputs);
  const RowBuffer input(kRows, kInputs);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    // Each group has its lowest level, and a step of either sign. The first outputs are at the levels' two ends.
    const int level = i % kGroupDepth == 0 || i < kInputs ? -8
                      : i < 2 * kInputs                   ? 7
                                                          : static_cast<int>(engine() % 16) - 8;
    weights[i] = to_bf16(static_cast<float>(i / kGroupDepth % 3 == 0 ? level : -level));
  }
  for (std::size_t i = 0; i < kInputs; ++i) {
    input[0][i] = 127;
    input[1][i] = -127;
    input[2][i] = i % kMaxDepth == 0 ? 127 : static_cast<float>(engine() % 255) - 127;
  }
  const std::array parts = {Tensor(weights, kInputs)};
  const RowBuffer output(kRows, kOutputs);
  Matrix(machine_, WeightFormat::int4, parts).multiply(input.first(kRows), output.first(kRows));
  const std::vector<float> floats = parts[0].to_floats();
  for (std::size_t i = 0; i < kRows * kOutputs; ++i) {
    const double expected = exact_dot(&floats[i % kOutputs * kInputs], input[i / kOutputs], kInputs);
    ASSERT_NEAR(output[i / kOutputs][i % kOutputs], expected, 0.1) << i;
  }
}

TEST_P(KernelsTest, Int2FindsTheRowThatTheInputIsLikeAndItsProduct) {
  constexpr std::size_t kInputs = kMaxDepth + 44, kOutputs = 150;
  const std::array parts = {random_tensor(kOutputs, kInputs)};
  const Matrix matrix(machine_, WeightFormat::int2, parts);
  const std::vector<float> floats = parts[0].to_floats();
  const RowBuffer input(1, kInputs);
  const RowBuffer output(1, kOutputs);
  for (std::size_t like = 0; like < kOutputs; ++like) {
    std::copy_n(&floats[like * kInputs], kInputs, input[0]);
    matrix.multiply(input.first(1), output.first(1));
    ASSERT_EQ(kernels_.best_logit({output[0], kOutputs}).id, like);
    ASSERT_NEAR(output[0][like] / exact_dot(input[0], input[0], kInputs), 1, 0.02);
  }
}

TEST_P(KernelsTest, TheShortlistIsTheHeadOfAStableSort) {
  for (const std::size_t size : {5U, 6U, 37U, 1000U}) {
    std::vector<float> logits = random_vector(size);
    for (float& logit : logits) logit = std::round(20 * logit);
    std::vector<std::uint32_t> order(size);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](std::uint32_t index) { return logits[index]; });
    std::array<Candidate, 5> best;
    ASSERT_TRUE(kernels_.shortlist(logits, best));
    for (std::size_t i = 0; i < best.size(); ++i) EXPECT_EQ(best.at(i).index, order[i]);
    for (const float bad : {std::numeric_limits<float>::quiet_NaN(), -std::numeric_limits<float>::infinity()}) {
      logits[size / 2] = bad;
      EXPECT_FALSE(kernels_.shortlist(logits, best));
    }
  }
}

TEST_P(KernelsTest, Int8SumsHoldTheLargestValuesAtAnyScale) {
  const std::vector<std::uint16_t> weights(kMaxDepth, to_bf16(-2));
  const Matrix matrix(machine_, WeightFormat::int8, std::array{Tensor(weights, kMaxDepth)});
  const RowBuffer input(1, kMaxDepth);
  const RowBuffer output(1, 1);
  for (const float value : {0.0F, 1e-25F, -3.0F, 1e30F}) {
    std::fill_n(input[0], kMaxDepth, value);
    matrix.multiply(input.first(1), output.first(1));
    EXPECT_FLOAT_EQ(output[0][0], -2 * value * kMaxDepth);
  }
}

TEST_P(KernelsTest, AnInputThatIsNotFiniteSpoilsItsOwnRowOnly) {
  constexpr std::size_t kInputs = kMaxDepth + 3;
  for (const WeightFormat format : kFormats) {
    const Matrix matrix(machine_, format, std::array{random_tensor(1, kInputs)});
    const RowBuffer output(2, 1);
    for (const float bad : {std::numeric_limits<float>::quiet_NaN(), -std::numeric_limits<float>::infinity()}) {
      for (std::size_t at = 0; at < kInputs; ++at) {
        const RowBuffer input = random_rows(2, kInputs);
        input[0][at] = bad;
        matrix.multiply(input.first(2), output.first(2));
        ASSERT_FALSE(std::isfinite(output[0][0])) << bad << " at " << at;
        ASSERT_TRUE(std::isfinite(output[1][0])) << bad << " at " << at;
      }
    }
  }
}

TEST_P(KernelsTest, AttentionMatchesDoubleArithmetic) {
  constexpr std::size_t kQueries = 9;
  constexpr std::size_t kKeys = 85;
  constexpr std::size_t kNarrowKeys = 41;
  for (const std::size_t width : {2U, 38U, 128U}) {
    const RowBuffer queries = random_rows(kQueries, width);
    const RowBuffer keys = random_rows(kKeys, width);
    const RowBuffer values = random_rows(kKeys, width);
    const RowBuffer scratch(1, attention_scratch_floats(kKeys, width, kernels_.query_lanes));
    const RowBuffer output = random_rows(kQueries, width);
    const auto run = [&](std::size_t first, std::size_t count) {
      return KeyRun::of(keys.slice(first, count), values.slice(first, count));
    };
    const std::size_t cell_bytes = head_bytes(KeyFormat::int16, width);
    const auto narrowed = [&](const RowBuffer& rows) {
      std::vector<std::byte> cells(kNarrowKeys * cell_bytes);
      for (std::size_t key = 0; key < kNarrowKeys; ++key) {
        // Puts the row on a grid that the format holds exactly, so that the expected values start from the same
        // numbers.
        const float step = std::ldexp(1.0F, -15 - static_cast<int>(key % 3));
        for (float& value : std::span(rows[key], width))
          value = step * std::round(std::clamp(value, -1.0F, 1.0F) * 32767);
        rows[key][key % width] = -32767 * step;
        narrow_head({rows[key], width}, &cells[key * cell_bytes]);
      }
      return cells;
    };
    const std::vector<std::byte> key_cells = narrowed(keys);
    const std::vector<std::byte> value_cells = narrowed(values);
    const KeyRun narrow{key_cells.data(), value_cells.data(), cell_bytes, kNarrowKeys, KeyFormat::int16};
    for (std::size_t first = 0; first < kQueries; first += kernels_.query_lanes) {
      kernels_.attend({queries.first(kQueries),
                       first,
                       std::min(kernels_.query_lanes, kQueries - first),
                       {narrow, run(kNarrowKeys, 0), run(kNarrowKeys, kKeys - kNarrowKeys)},
                       width,
                       scratch[0],
                       output.first(kQueries),
                       1 / std::sqrt(static_cast<float>(width))});
    }

    for (std::size_t query = 0; query < kQueries; ++query) {
      std::vector<double> sums(width);
      double total = 0;
      for (std::size_t key = 0; key < kKeys; ++key) {
        const double weight = std::exp(exact_dot(queries[query], keys[key], width) / std::sqrt(width));
        total += weight;
        for (std::size_t i = 0; i < width; ++i) sums[i] += weight * values[key][i];
      }
      for (std::size_t i = 0; i < width; ++i) ASSERT_NEAR(output[query][i], sums[i] / total, 1e-6) << width;
    }
  }
}

TEST_P(KernelsTest, SwigluHoldsFarFromZero) {
  const std::vector<float> gates = {-1e30F, -200, -20, -1, 0, 0.5F, 20, 200, 1e30F};
  for (const float gate : gates) {
    const std::vector<float> gate_row(19, gate);
    const std::vector<float> up(19, 2);
    std::vector<float> result(19);
    kernels_.swiglu(gate_row.data(), up.data(), result.size(), result.data());
    const double expected = 2 * double{gate} / (1 + std::exp(-double{gate}));
    for (const float value : result) ASSERT_NEAR(value, expected, 1e-4 + 1e-6 * std::abs(expected)) << gate;
  }
}

TEST_P(KernelsTest, BestLogitFindsAnyPairAndPrefersTheLowerId) {
  constexpr std::int32_t kSize = 37;
  for (std::int32_t first = 0; first < kSize; ++first) {
    for (std::int32_t second = 0; second < kSize; ++second) {
      if (first == second) continue;
      std::vector<float> logits = random_vector(kSize);
      *(logits.begin() + first) = 5;
      *(logits.begin() + second) = 3;
      ASSERT_EQ(kernels_.best_logit(logits).id, first);
      ASSERT_EQ(kernels_.best_logit(logits).margin, 2);
      *(logits.begin() + second) = 5;
      ASSERT_EQ(kernels_.best_logit(logits).id, std::min(first, second));
      ASSERT_EQ(kernels_.best_logit(logits).margin, 0);
    }
  }
}

TEST_P(KernelsTest, BestLogitSeesWhatIsNotFiniteAnywhere) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const float bad : {std::numeric_limits<float>::quiet_NaN(), kInfinity, -kInfinity}) {
    for (std::size_t at = 0; at < 37; ++at) {
      std::vector<float> logits = random_vector(37);
      logits[at] = bad;
      ASSERT_TRUE(std::isnan(kernels_.best_logit(logits).margin)) << bad << " at " << at;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, KernelsTest, testing::ValuesIn(runnable_kernels()), [](const auto& test) {
  return std::string(test.param.name) + (test.param.uses_dot_products ? "_dot" : "");
});

}  // namespace
}  // namespace dspark::native
