// Loops over arrays of any length. Compiled once per instruction set by kernels.cpp.

// Highway's include guard, which opens once for each instruction set.
#if defined(DSPARK_NATIVE_LANES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DSPARK_NATIVE_LANES_INL
#undef DSPARK_NATIVE_LANES_INL
#else
#define DSPARK_NATIVE_LANES_INL
#endif

#include <cstring>

#include "drafter/native/multiply-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace dspark::native::HWY_NAMESPACE {

inline constexpr Floats kAll;
/// For what is left of an array after its whole vectors.
inline constexpr hn::CappedTag<float, 1> kOne;

/// Calls `body(d, i)` for each whole vector of an array, then for each element left, with `d` the tag to use.
template <typename Body>
HWY_INLINE void for_lanes(std::size_t count, const Body& body) {
  std::size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(kAll, i);
  for (; i < count; ++i) body(kOne, i);
}

inline void widen(const std::byte* from, std::size_t count, float* to) {
  for_lanes(count, [=](auto d, std::size_t i) HWY_ATTR {
    const hn::Rebind<std::uint16_t, decltype(d)> halves;
    std::uint16_t aligned[kLanes];
    std::memcpy(aligned, from + 2 * i, 2 * hn::Lanes(d));
    const auto words = hn::PromoteTo(hn::RebindToUnsigned<decltype(d)>(), hn::LoadU(halves, aligned));
    hn::StoreU(hn::BitCast(d, hn::ShiftLeft<16>(words)), d, to + i);
  });
}

}  // namespace dspark::native::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
