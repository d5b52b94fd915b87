// A projection as one run of bytes, for the wire and for a child drafter: epsilon, then the norm, then the matrix.
#pragma once

#include "dspark/drafter.hpp"
#include "protocol/wire.hpp"

namespace dspark::protocol {

/// No drafter's comes near it, and a client allocates no more on a worker's word.
inline constexpr std::size_t kMaxProjectionBytes = std::size_t{4} << 30;

std::size_t packed_projection_bytes(const Geometry& geometry);

/// Whether it can be offered: it is not empty or too large, and makes rows smaller. Throws ConfigError if its sizes
/// are not the geometry's.
bool can_offer(const Projection& projection, const Geometry& geometry);

/// Copies the packed bytes from `offset` on, as many as fit, and gives their number.
std::size_t pack_projection(const Projection& projection, std::uint64_t offset, MutableBytes to);
/// A view of `packed`, which is whole and aligned for floats.
Projection unpack_projection(Bytes packed, const Geometry& geometry);

std::uint32_t checksum_of(const Projection& projection);

}  // namespace dspark::protocol
