// Attention. Compiled once per instruction set by kernels.cpp.
//
// Lanes run across queries, and each value of a key is broadcast. So no sum crosses lanes, and a key that has been
// fetched serves every query.

// Highway's include guard, which opens once for each instruction set.
#if defined(DSPARK_NATIVE_ATTEND_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DSPARK_NATIVE_ATTEND_INL
#undef DSPARK_NATIVE_ATTEND_INL
#else
#define DSPARK_NATIVE_ATTEND_INL
#endif

#include <hwy/contrib/math/math-inl.h>

#include "drafter/native/lanes-inl.hpp"
#include "drafter/native/multiply-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dspark::native::HWY_NAMESPACE {

inline constexpr std::size_t kQueryVectors = 2;
inline constexpr std::size_t kQueryLanes = kQueryVectors * kLanes;

/// Highway's exp holds up to 88 and no further.
template <typename D>
HWY_INLINE hn::Vec<D> bounded_exp(D d, hn::Vec<D> x) {
  return hn::Exp(d, hn::Min(hn::Max(x, hn::Set(d, -80.0F)), hn::Set(d, 80.0F)));
}

/// `sums[item] += Σ factors[item][step] × lanes[step]`, where `sums` and `lanes` have `kQueryLanes` floats to an index.
struct Mixture {
  const float* factors = nullptr;
  std::size_t item_stride = 0;
  std::size_t step_stride = 0;
  const float* lanes = nullptr;
  std::size_t steps = 0;
  float* sums = nullptr;
};

/// Runs through the memory that comes next, a few bytes with each step.
struct Prefetcher {
  const std::byte* next = nullptr;
  std::size_t stride = 0;
};

template <std::size_t kItems>
HWY_INLINE void mix_tile(const Mixture& mixture, std::size_t first_item, Prefetcher& ahead) {
  const Floats d;
  float* const stored = mixture.sums + first_item * kQueryLanes;
  Vector sums[kItems * kQueryVectors];
  HWY_UNROLL(12)
  for (std::size_t i = 0; i < kItems * kQueryVectors; ++i) sums[i] = hn::LoadU(d, stored + i * kLanes);
  const float* factors = mixture.factors + first_item * mixture.item_stride;
  for (std::size_t step = 0; step < mixture.steps; ++step, factors += mixture.step_stride) {
    __builtin_prefetch(ahead.next, /*write=*/0, /*locality=*/2);
    ahead.next += ahead.stride;
    const Vector low = hn::LoadU(d, mixture.lanes + step * kQueryLanes);
    const Vector high = hn::LoadU(d, mixture.lanes + step * kQueryLanes + kLanes);
    HWY_UNROLL(6)
    for (std::size_t item = 0; item < kItems; ++item) {
      const Vector factor = hn::Set(d, factors[item * mixture.item_stride]);
      sums[2 * item] = hn::MulAdd(factor, low, sums[2 * item]);
      sums[2 * item + 1] = hn::MulAdd(factor, high, sums[2 * item + 1]);
    }
  }
  HWY_UNROLL(12)
  for (std::size_t i = 0; i < kItems * kQueryVectors; ++i) hn::StoreU(sums[i], d, stored + i * kLanes);
}

/// `next` is fetched into the cache meanwhile.
DSPARK_KEEP_SUMS_IN_REGISTERS HWY_NOINLINE inline void mix(const Mixture mixture, std::size_t items, Bytes next) {
  // Twelve sums leave room in 16 registers for the two of lanes and a factor.
  constexpr std::size_t kTileItems = 6;
  const std::size_t steps = ceil_div(items, kTileItems) * mixture.steps;
  Prefetcher ahead{next.data(), ceil_div(next.size(), steps)};
  std::size_t item = 0;
  for (; item + kTileItems <= items; item += kTileItems) mix_tile<kTileItems>(mixture, item, ahead);
  for (; item + 2 <= items; item += 2) mix_tile<2>(mixture, item, ahead);
  if (item < items) mix_tile<1>(mixture, item, ahead);
}

HWY_INLINE void widen_head(const std::byte* head, std::size_t head_dim, float* to) {
  const auto* const levels = reinterpret_cast<const std::int16_t*>(head);
  const float scale = *reinterpret_cast<const float*>(levels + head_dim);
  for_lanes(head_dim, [=](auto d, std::size_t i) HWY_ATTR {
    const auto halves = hn::LoadU(hn::Rebind<std::int16_t, decltype(d)>(), levels + i);
    const auto words = hn::PromoteTo(hn::RebindToSigned<decltype(d)>(), halves);
    hn::StoreU(hn::ConvertTo(d, words) * hn::Set(d, scale), d, to + i);
  });
}

/// Keys or values as floats.
struct Piece {
  const float* data = nullptr;
  std::size_t stride = 0;
  std::size_t count = 0;
};

/// Calls `body(piece, index of its first row, the next piece's bytes)` for all keys or all values. Gives their count.
template <typename Body>
HWY_INLINE std::size_t for_pieces(const Attention& task, const std::byte* KeyRun::*part, float* widened,
                                  const Body& body) {
  std::size_t index = 0;
  for (const KeyRun& run : task.runs) {
    const auto row_at = [&](std::size_t row) { return run.*part + row * run.stride_bytes; };
    for (std::size_t first = 0, end = 0; first < run.count; index += end - first, first = end) {
      end = std::min(first + kPieceRows, run.count);
      Piece piece{reinterpret_cast<const float*>(row_at(first)), run.stride_bytes / sizeof(float), end - first};
      if (run.format == KeyFormat::int16) {
        piece = {widened, task.head_dim, end - first};
        for (std::size_t row = 0; row < piece.count; ++row) {
          widen_head(row_at(first + row), task.head_dim, widened + row * task.head_dim);
        }
      }
      body(piece, index, Bytes{row_at(end), std::min(kPieceRows, run.count - end) * run.stride_bytes});
    }
  }
  return index;
}

/// Turns one vector's scores into weights that are not yet normalised, and gives their sum. A lane sees the keys from
/// `begin` up to `end`.
HWY_INLINE Vector weigh(float* scores, std::size_t count, Vector begin, Vector end) {
  const Floats d;
  const Vector one = hn::Set(d, 1.0F);
  Vector highest = hn::Set(d, std::numeric_limits<float>::lowest());
  Vector index = hn::Zero(d);
  for (std::size_t key = 0; key < count; ++key, index += one) {
    const Vector score = hn::LoadU(d, scores + key * kQueryLanes);
    highest = hn::IfThenElse(hn::And(begin <= index, index < end), hn::Max(highest, score), highest);
  }
  Vector sum = index = hn::Zero(d);
  for (std::size_t key = 0; key < count; ++key, index += one) {
    const Vector weight = bounded_exp(d, hn::LoadU(d, scores + key * kQueryLanes) - highest);
    const Vector seen = hn::IfThenElseZero(hn::And(begin <= index, index < end), weight);
    hn::StoreU(seen, d, scores + key * kQueryLanes);
    sum += seen;
  }
  return sum;
}

inline void attend(const Attention& task) {
  const Floats d;
  const std::size_t width = task.head_dim;
  const std::size_t block_rows = task.queries.count;
  float* const widened = task.scratch;
  float* const queries = widened + kPieceRows * width;
  float* const outputs = queries + width * kQueryLanes;
  float* const scores = outputs + width * kQueryLanes;
  const auto row_of = [&](std::size_t lane) { return (task.first_query + lane) % block_rows; };
  const auto place_of = [&](Rows rows, std::size_t lane) {
    return rows[row_of(lane)] + (task.first_query + lane) / block_rows * width;
  };

  std::fill(queries, scores, 0.0F);
  for (std::size_t lane = 0; lane < task.query_count; ++lane) {
    const float* const query = place_of(task.queries, lane);
    for (std::size_t i = 0; i < width; ++i) queries[i * kQueryLanes + lane] = task.scale * query[i];
  }
  const auto score = [&](Piece keys, std::size_t first, Bytes next) HWY_ATTR {
    std::fill_n(scores + first * kQueryLanes, keys.count * kQueryLanes, 0.0F);
    mix({keys.data, keys.stride, 1, queries, width, scores + first * kQueryLanes}, keys.count, next);
  };
  const std::size_t count = for_pieces(task, &KeyRun::keys, widened, score);

  std::array<float, kQueryLanes> begins{}, ends{}, sums{};
  for (std::size_t lane = 0; lane < kQueryLanes; ++lane) {
    begins[lane] = static_cast<float>(task.edge + static_cast<std::ptrdiff_t>(row_of(lane)) * task.edge_step);
    ends[lane] = static_cast<float>(task.causal ? count - block_rows + row_of(lane) + 1 : count);
  }
  for (std::size_t lane = 0; lane < kQueryLanes; lane += kLanes) {
    hn::StoreU(weigh(scores + lane, count, hn::LoadU(d, &begins[lane]), hn::LoadU(d, &ends[lane])), d, &sums[lane]);
  }

  for_pieces(task, &KeyRun::values, widened, [&](Piece values, std::size_t first, Bytes next) HWY_ATTR {
    mix({values.data, 1, values.stride, scores + first * kQueryLanes, values.count, outputs}, width, next);
  });
  for (std::size_t lane = 0; lane < task.query_count; ++lane) {
    float* const output = place_of(task.output, lane);
    const float scale = 1 / sums[lane];
    for (std::size_t i = 0; i < width; ++i) output[i] = scale * outputs[i * kQueryLanes + lane];
  }
}

}  // namespace dspark::native::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
