#include "multiply_adds.hpp"

// Highway includes this file again for each instruction set that is left: those of the drafter's kernels.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "multiply_adds.cpp"
#include <hwy/foreach_target.h>
// This must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dspark::native::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

float run_chains(std::size_t count, float seed) {
  // Enough independent sums to hide the instruction's latency, and few enough to stay in 16 registers.
  constexpr std::size_t kChains = 12;
  const hn::ScalableTag<float> d;
  const auto factor = hn::Set(d, seed);
  hn::Vec<decltype(d)> sums[kChains];
  HWY_UNROLL(12)
  for (std::size_t chain = 0; chain < kChains; ++chain) sums[chain] = hn::Set(d, static_cast<float>(chain));

  for (std::size_t done = 0; done < count; done += kChains * hn::Lanes(d)) {
    HWY_UNROLL(12)
    for (auto& sum : sums) sum = hn::MulAdd(factor, factor, sum);
  }

  auto total = hn::Zero(d);
  HWY_UNROLL(12)
  for (const auto& sum : sums) total += sum;
  return hn::GetLane(total);
}

}  // namespace dspark::native::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dspark::native {

HWY_EXPORT(run_chains);
float multiply_adds(std::size_t count, float seed) { return HWY_DYNAMIC_DISPATCH(run_chains)(count, seed); }

}  // namespace dspark::native
#endif
