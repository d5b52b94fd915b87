// The random numbers of sampled mode.
#pragma once

#include <cstdint>

#include "dspark/sampler.hpp"

namespace dspark::protocol {

/// Every q is a whole count out of this many, which a float holds exactly.
inline constexpr std::uint32_t kTotalCount = 1U << 24;

std::uint64_t sampling_key(std::uint32_t session, std::uint32_t slot, std::uint32_t generation, std::int64_t seed);

/// Uniform below `kTotalCount`.
std::uint32_t ticket(const Draw& draw);

}  // namespace dspark::protocol
