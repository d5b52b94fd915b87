#include "drafter/native/kernels.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <string>

#include "base/setting_error.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

// Highway includes this file again for each instruction set that is left. Its lower bits are the newer sets.
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels.cpp"
#include <hwy/foreach_target.h>
// These must follow foreach_target.h.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "drafter/native/attend-inl.hpp"
#include "drafter/native/lanes-inl.hpp"
#include "drafter/native/multiply-inl.hpp"
#include "drafter/native/multiply_int2-inl.hpp"
#include "drafter/native/multiply_int4-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dspark::native::HWY_NAMESPACE {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

template <typename Whole>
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

  constexpr float kLimit = std::numeric_limits<Whole>::max();
  const hn::Rebind<Whole, Floats> narrow;
  const Vector inverse_scale = hn::Set(kAll, kLimit / largest);
  for (std::size_t i = 0; i < kMaxDepth; i += kLanes) {
    const auto rounded = hn::DemoteTo(narrow, hn::NearestInt(hn::LoadU(kAll, from + i) * inverse_scale));
    hn::StoreU(rounded, narrow, reinterpret_cast<Whole*>(to) + i);
  }
  to[kRoundedScaleAt] = largest / kLimit;
}

void round_for_int4(const float* from, std::size_t count, float* to) {
  round_band<std::int8_t>(from, count, to);
  const auto* values = reinterpret_cast<const std::int8_t*>(to);
  for (std::size_t group = 0; group < kMaxDepth / kGroupDepth; ++group, values += kGroupDepth) {
    const auto word = static_cast<std::uint32_t>(-8 * std::accumulate(values, values + kGroupDepth, 0)) & 0xFFFFU;
    std::memcpy(to + kGroupSumsAt + group, &word, sizeof word);
  }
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

void rotate(float* head, const float* cos_sin, std::size_t half) {
  for_lanes(half, [=](auto d, std::size_t i) HWY_ATTR {
    const auto x = hn::LoadU(d, head + i);
    const auto y = hn::LoadU(d, head + half + i);
    const auto cosine = hn::LoadU(d, cos_sin + i);
    const auto sine = hn::LoadU(d, cos_sin + half + i);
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

bool shortlist(std::span<const float> logits, std::span<Candidate> best) {
  std::size_t held = 0;
  const auto consider = [&](std::size_t begin, std::size_t end) {
    for (std::size_t index = begin; index < end; ++index) {
      if (!std::isfinite(logits[index])) return false;
      if (held == best.size() && logits[index] <= best.back().logit) continue;
      held = std::min(held + 1, best.size());
      std::size_t place = held - 1;
      for (; place > 0 && best[place - 1].logit < logits[index]; --place) best[place] = best[place - 1];
      best[place] = {logits[index], static_cast<std::uint32_t>(index)};
    }
    return true;
  };
  std::size_t i = best.size();
  if (!consider(0, i)) return false;
  for (; i + kLanes <= logits.size(); i += kLanes) {
    const Vector next = hn::LoadU(kAll, &logits[i]);
    const auto ruled_out = hn::And(next <= hn::Set(kAll, best.back().logit), next >= hn::Set(kAll, kLowest));
    if (!hn::AllTrue(kAll, ruled_out) && !consider(i, i + kLanes)) return false;
  }
  return consider(i, logits.size());
}

}  // namespace

template <bool kDotProducts>
constexpr Kernels kKernelsWith = {
    // On Arm only the baseline is kept, which is NEON under a name that depends on Highway's release.
    .name = HWY_TARGET == HWY_AVX3   ? "avx512"
            : HWY_TARGET == HWY_AVX2 ? "avx2"
            : HWY_ARCH_ARM           ? "neon"
                                     : "baseline",
    .panel_width = kPanelWidth,
    .int4_panel_width = kInt4PanelWidth,
    .int2_panel_width = kInt2PanelWidth,
    .query_lanes = kQueryLanes,
    .uses_dot_products = kDotProducts,
    .multiply_bf16 = multiply_block<Bf16Block>,
    .multiply_int8 = multiply_block<Int8Block>,
    .multiply_int4 = multiply_int4<kDotProducts>,
    .multiply_int2 = multiply_int2,
    .round_for_int8 = round_band<std::int16_t>,
    .round_for_int4 = round_for_int4,
    .tabulate_for_int2 = tabulate_for_int2,
    .attend = attend,
    .widen = widen,
    .dot = dot,
    .normalize = normalize,
    .rotate = rotate,
    .swiglu = swiglu,
    .geglu = geglu,
    .soft_cap = soft_cap,
    .best_logit = best_logit,
    .shortlist = shortlist,
};
/// Without the dot-product instructions, and with them.
constexpr std::array<Kernels, 2> kKernels = {kKernelsWith<false>, kKernelsWith<true>};

}  // namespace dspark::native::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dspark::native {

std::vector<Kernels> runnable_kernels() {
  std::vector<Kernels> runnable;
  const auto offer = [&](const std::array<Kernels, 2>* compiled, bool has_dot_products) {
    if (compiled == nullptr || (!runnable.empty() && runnable.back().name == compiled->front().name)) return;
    if (has_dot_products) runnable.push_back(compiled->back());
    runnable.push_back(compiled->front());
  };
#if HWY_ARCH_X86
  // Highway's own detection is all that its shared library would be needed for, and a wheel cannot carry that.
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd");
  // Clang 14 has no name for AVX-VNNI.
  std::array<unsigned, 4> leaf{};
  const bool has_avx_vnni =
      __get_cpuid_count(7, 1, leaf.data(), &leaf[1], &leaf[2], &leaf[3]) != 0 && (leaf[0] & 1U << 4) != 0;
  if (has_avx512) offer(HWY_CHOOSE_AVX3(kKernels), __builtin_cpu_supports("avx512vnni"));
  if (has_avx2) offer(HWY_CHOOSE_AVX2(kKernels), has_avx_vnni);
  offer(&HWY_NAMESPACE::kKernels, false);
#else
  offer(&HWY_NAMESPACE::kKernels, (::getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0);
#endif
  return runnable;
}

Kernels choose_kernels(std::string_view name) {
  std::string names;
  for (const Kernels& kernels : runnable_kernels()) {
    if (name.empty() || name == kernels.name) return kernels;
    if (!kernels.uses_dot_products) names += fmt::format("{}{}", names.empty() ? "" : ", ", kernels.name);
  }
  throw SettingError(
      {"isa"},
      fmt::format("the instruction set {} does not run on this CPU; give one of {}, or leave it out", name, names));
}

}  // namespace dspark::native
#endif
