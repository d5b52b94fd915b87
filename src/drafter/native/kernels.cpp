#include "drafter/native/kernels.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>

#include "base/setting_error.hpp"

// Highway includes this file again for each instruction set that is left. Its lower bits are the newer sets.
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "drafter/native/kernels.cpp"
#include <hwy/foreach_target.h>
// These must follow foreach_target.h.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "drafter/native/multiply-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dspark::native::HWY_NAMESPACE {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr Floats kAll;
/// For what is left of an array after its whole vectors.
constexpr hn::CappedTag<float, 1> kOne;

/// Calls `body(d, i)` for each whole vector of an array, then for each element left, with `d` the tag to use.
template <typename Body>
HWY_INLINE void for_lanes(std::size_t count, const Body& body) {
  std::size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(kAll, i);
  for (; i < count; ++i) body(kOne, i);
}

/// Highway's exp holds up to 88 and no further.
template <typename D>
HWY_INLINE hn::Vec<D> bounded_exp(D d, hn::Vec<D> x) {
  return hn::Exp(d, hn::Min(hn::Max(x, hn::Set(d, -80.0F)), hn::Set(d, 80.0F)));
}

void widen(const std::byte* from, std::size_t count, float* to) {
  for_lanes(count, [=](auto d, std::size_t i) HWY_ATTR {
    const hn::Rebind<std::uint16_t, decltype(d)> halves;
    std::uint16_t aligned[kLanes];
    std::memcpy(aligned, from + 2 * i, 2 * hn::Lanes(d));
    const auto words = hn::PromoteTo(hn::RebindToUnsigned<decltype(d)>(), hn::LoadU(halves, aligned));
    hn::StoreU(hn::BitCast(d, hn::ShiftLeft<16>(words)), d, to + i);
  });
}

void round_band(const float* from, std::size_t count, float* to) {
  std::array<float, kMaxDepth> padded;
  if (count < kMaxDepth) {
    std::fill(std::copy_n(from, count, padded.begin()), padded.end(), 0.0F);
    from = padded.data();
  }
  // Magnitudes are ordered like their bits, with NaN on top. The floor keeps the scale and its inverse normal numbers.
  const hn::RebindToSigned<Floats> words;
  auto bits = hn::BitCast(words, hn::Set(kAll, 0x1p-100F));
  for (std::size_t i = 0; i < kMaxDepth; i += kLanes) {
    bits = hn::Max(bits, hn::BitCast(words, hn::Abs(hn::LoadU(kAll, from + i))));
  }
  const float largest = hn::GetLane(hn::BitCast(kAll, hn::MaxOfLanes(words, bits)));
  if (!std::isfinite(largest)) {
    to[kRoundedScaleAt] = std::numeric_limits<float>::quiet_NaN();
    return;
  }

  constexpr float kLimit = std::numeric_limits<std::int16_t>::max();
  const hn::Rebind<std::int16_t, Floats> halves;
  const Vector inverse_scale = hn::Set(kAll, kLimit / largest);
  for (std::size_t i = 0; i < kMaxDepth; i += kLanes) {
    const auto rounded = hn::DemoteTo(halves, hn::NearestInt(hn::LoadU(kAll, from + i) * inverse_scale));
    hn::StoreU(rounded, halves, reinterpret_cast<std::int16_t*>(to) + i);
  }
  to[kRoundedScaleAt] = largest / kLimit;
}

HWY_INLINE float dot(const float* a, const float* b, std::size_t count) {
  Vector sums = hn::Zero(kAll);
  std::size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums = hn::MulAdd(hn::LoadU(kAll, a + i), hn::LoadU(kAll, b + i), sums);
  float sum = hn::GetLane(hn::SumOfLanes(kAll, sums));
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

bool normalize(const float* from, std::span<const float> weight, float epsilon, float* to) {
  const float mean_square = dot(from, from, weight.size()) / static_cast<float>(weight.size());
  const float scale = 1 / std::sqrt(mean_square + epsilon);
  for_lanes(weight.size(), [=](auto d, std::size_t i) HWY_ATTR {
    hn::StoreU(hn::LoadU(d, from + i) * hn::Set(d, scale) * hn::LoadU(d, &weight[i]), d, to + i);
  });
  return std::isfinite(mean_square);
}

void rotate(float* head, const float* turn, std::size_t half) {
  for_lanes(half, [=](auto d, std::size_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, head + i);
    const auto y = hn::LoadU(d, head + half + i);
    const auto cosine = hn::LoadU(d, turn + i);
    const auto sine = hn::LoadU(d, turn + half + i);
    hn::StoreU(hn::NegMulAdd(y, sine, x * cosine), d, head + i);
    hn::StoreU(hn::MulAdd(x, sine, y * cosine), d, head + half + i);
  });
}

void swiglu(const float* gate, const float* up, std::size_t count, float* to) {
  for_lanes(count, [=](auto d, std::size_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, gate + i);
    hn::StoreU(x / (hn::Set(d, 1.0F) + bounded_exp(d, hn::Neg(x))) * hn::LoadU(d, up + i), d, to + i);
  });
}

void geglu(const float* gate, const float* up, std::size_t count, float* to) {
  // x/2 × (1 + tanh y) is x × sigmoid(2y).
  constexpr float kLinear = 1.5957691216F, kCubic = kLinear * 0.044715F;
  for_lanes(count, [=](auto d, std::size_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, gate + i);
    const auto twice_y = x * hn::MulAdd(x * x, hn::Set(d, kCubic), hn::Set(d, kLinear));
    hn::StoreU(x / (hn::Set(d, 1.0F) + bounded_exp(d, hn::Neg(twice_y))) * hn::LoadU(d, up + i), d, to + i);
  });
}

void soft_cap(std::span<float> values, float cap) {
  for_lanes(values.size(), [=](auto d, std::size_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, &values[i]);
    const auto capped = hn::Set(d, cap) * hn::Tanh(d, x / hn::Set(d, cap));
    hn::StoreU(hn::MulAdd(x, hn::Zero(d), capped), d, &values[i]);
  });
}

void softmax(float* scores, std::size_t count) {
  float highest = kLowest;
  for_lanes(count, [&](auto d, std::size_t i) HWY_ATTR {
    highest = std::max(highest, hn::GetLane(hn::MaxOfLanes(d, hn::LoadU(d, scores + i))));
  });
  float sum = 0;
  for_lanes(count, [&](auto d, std::size_t i) HWY_ATTR {
    const auto weights = bounded_exp(d, hn::LoadU(d, scores + i) - hn::Set(d, highest));
    hn::StoreU(weights, d, scores + i);
    sum += hn::GetLane(hn::SumOfLanes(d, weights));
  });
  for_lanes(count, [=](auto d, std::size_t i)
                       HWY_ATTR { hn::StoreU(hn::LoadU(d, scores + i) / hn::Set(d, sum), d, scores + i); });
}

/// A few keys or values that share each load of a query or an output. A short group repeats its last row.
struct Group {
  static constexpr std::size_t kSize = 4;
  std::array<const float*, kSize> rows;
  std::size_t count;
  /// Of its first row among the scores.
  std::size_t column;
};

/// Returns the number of rows.
template <typename Body>
HWY_INLINE std::size_t for_groups(const Attention& head, Rows KeyRun::*part, const Body& body) {
  std::size_t column = 0;
  for (const KeyRun& run : head.runs) {
    const Rows rows = run.*part;
    for (std::size_t first = 0; first < rows.count; first += Group::kSize) {
      Group group = {{}, std::min(Group::kSize, rows.count - first), column};
      for (std::size_t j = 0; j < Group::kSize; ++j) group.rows[j] = rows[first + std::min(j, group.count - 1)];
      for (std::size_t query = 0; query < head.queries.count; ++query) body(group, query);
      column += group.count;
    }
  }
  return column;
}

HWY_INLINE void score(const float* query, const Group& keys, std::size_t width, float scale, float* scores) {
  const std::size_t whole = width / kLanes * kLanes;
  Vector sums[Group::kSize] = {hn::Zero(kAll), hn::Zero(kAll), hn::Zero(kAll), hn::Zero(kAll)};
  for (std::size_t i = 0; i < whole; i += kLanes) {
    const Vector part = hn::LoadU(kAll, query + i);
    HWY_UNROLL(4)
    for (std::size_t j = 0; j < Group::kSize; ++j)
      sums[j] = hn::MulAdd(part, hn::LoadU(kAll, keys.rows[j] + i), sums[j]);
  }
  HWY_UNROLL(4)
  for (std::size_t j = 0; j < Group::kSize; ++j) {
    float sum = hn::GetLane(hn::SumOfLanes(kAll, sums[j]));
    for (std::size_t i = whole; i < width; ++i) sum += query[i] * keys.rows[j][i];
    if (j < keys.count) scores[keys.column + j] = scale * sum;
  }
}

HWY_INLINE void add_values(const float* scores, const Group& values, std::size_t width, float* to) {
  std::array<float, Group::kSize> weights;
  HWY_UNROLL(4)
  for (std::size_t j = 0; j < Group::kSize; ++j) weights[j] = j < values.count ? scores[values.column + j] : 0;
  for_lanes(width, [=, rows = values.rows](auto d, std::size_t i) HWY_ATTR {
    auto sum = hn::LoadU(d, to + i);
    HWY_UNROLL(4)
    for (std::size_t j = 0; j < Group::kSize; ++j)
      sum = hn::MulAdd(hn::Set(d, weights[j]), hn::LoadU(d, rows[j] + i), sum);
    hn::StoreU(sum, d, to + i);
  });
}

/// Keys make the outer loops, so that a window too large for the cache is read once for all queries.
void attend(const Attention& head) {
  const std::size_t width = head.head_dim;
  const std::size_t count = for_groups(head, &KeyRun::keys, [&](const Group& keys, std::size_t query) HWY_ATTR {
    score(head.queries[query], keys, width, head.scale, head.scores[query]);
  });
  for (std::size_t query = 0; query < head.queries.count; ++query) {
    const auto begin = static_cast<std::size_t>(
        std::max<std::ptrdiff_t>(head.edge + static_cast<std::ptrdiff_t>(query) * head.edge_step, 0));
    const std::size_t end = head.causal ? count - head.queries.count + query + 1 : count;
    float* scores = head.scores[query];
    std::fill_n(scores, begin, 0.0F);
    softmax(scores + begin, end - begin);
    std::fill(scores + end, scores + count, 0.0F);
    std::fill_n(head.output[query], width, 0.0F);
  }
  for_groups(head, &KeyRun::values, [&](const Group& values, std::size_t query) HWY_ATTR {
    add_values(head.scores[query], values, width, head.output[query]);
  });
}

BestLogit best_logit(std::span<const float> logits) {
  // Each lane keeps its own two best. `poison` stays 0 until it meets an infinity or a NaN.
  Vector firsts = hn::Set(kAll, kLowest);
  Vector seconds = firsts;
  Vector poison = hn::Zero(kAll);
  const std::size_t whole = logits.size() / kLanes * kLanes;
  for (std::size_t i = 0; i < whole; i += kLanes) {
    const Vector next = hn::LoadU(kAll, &logits[i]);
    poison = hn::MulAdd(next, hn::Zero(kAll), poison);
    seconds = hn::Max(seconds, hn::Min(firsts, next));
    firsts = hn::Max(firsts, next);
  }

  std::array<float, 3 * kLanes> finalists{};
  finalists.fill(kLowest);
  hn::StoreU(firsts, kAll, finalists.data());
  hn::StoreU(seconds, kAll, &finalists[kLanes]);
  std::copy_n(logits.data() + whole, logits.size() - whole, &finalists[2 * kLanes]);
  float first = kLowest;
  float second = kLowest;
  float any_poison = hn::GetLane(hn::SumOfLanes(kAll, poison));
  for (const float next : finalists) {
    any_poison += next * 0;
    second = std::max(second, std::min(first, next));
    first = std::max(first, next);
  }
  if (std::isnan(any_poison)) return {0, any_poison};

  std::size_t id = 0;
  while (id < whole && hn::AllFalse(kAll, hn::LoadU(kAll, &logits[id]) == hn::Set(kAll, first))) id += kLanes;
  while (logits[id] != first) ++id;
  return {static_cast<std::int32_t>(id), first - second};
}

}  // namespace

constexpr Kernels kKernels = {
    // On Arm only the baseline is kept, which is NEON under a name that depends on Highway's release.
    .name = HWY_TARGET == HWY_AVX3   ? "avx512"
            : HWY_TARGET == HWY_AVX2 ? "avx2"
            : HWY_ARCH_ARM           ? "neon"
                                     : "baseline",
    .panel_width = kPanelWidth,
    .multiply_bf16 = multiply_block<Bf16Block>,
    .multiply_int8 = multiply_block<Int8Block>,
    .round_band = round_band,
    .attend = attend,
    .widen = widen,
    .dot = dot,
    .normalize = normalize,
    .rotate = rotate,
    .swiglu = swiglu,
    .geglu = geglu,
    .soft_cap = soft_cap,
    .best_logit = best_logit,
};

}  // namespace dspark::native::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dspark::native {

std::vector<Kernels> runnable_kernels() {
  std::vector<Kernels> runnable;
#if HWY_ARCH_X86
  // Highway's own detection is all that its shared library would be needed for, and a wheel cannot carry that.
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd");
  const auto offer = [&](bool supported, const Kernels* compiled) {
    if (supported && compiled != nullptr) runnable.push_back(*compiled);
  };
  offer(has_avx512, HWY_CHOOSE_AVX3(kKernels));
  offer(has_avx2, HWY_CHOOSE_AVX2(kKernels));
#endif
  // The compiler's own target needs no asking: plain C++ on x86-64, NEON on aarch64.
  if (runnable.empty() || runnable.back().name != HWY_NAMESPACE::kKernels.name) {
    runnable.push_back(HWY_NAMESPACE::kKernels);
  }
  return runnable;
}

Kernels choose_kernels(std::string_view name) {
  std::string names;
  for (const Kernels& kernels : runnable_kernels()) {
    if (name.empty() || name == kernels.name) return kernels;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", kernels.name);
  }
  throw SettingError(
      {"isa"},
      fmt::format("the instruction set {} does not run on this CPU; give one of {}, or leave it out", name, names));
}

}  // namespace dspark::native
#endif
