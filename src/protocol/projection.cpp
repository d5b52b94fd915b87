#include "protocol/projection.hpp"

#include <fmt/format.h>
#include <zlib.h>

#include "dspark/error.hpp"

namespace dspark::protocol {
namespace {

std::array<Bytes, 3> parts_of(const Projection& projection) {
  return {bytes_of(projection.epsilon), std::as_bytes(projection.norm), std::as_bytes(projection.matrix)};
}

std::size_t matrix_values(const Geometry& geometry) {
  return std::size_t{geometry.hidden} * geometry.hidden * geometry.taps.size();
}

}  // namespace

std::size_t packed_projection_bytes(const Geometry& geometry) {
  return sizeof(float) * (1 + geometry.hidden) + sizeof(std::uint16_t) * matrix_values(geometry);
}

bool can_offer(const Projection& projection, const Geometry& geometry) {
  if (projection.norm.empty() && projection.matrix.empty()) return false;
  if (projection.norm.size() != geometry.hidden || projection.matrix.size() != matrix_values(geometry)) {
    throw ConfigError(
        fmt::format("the drafter's projection has {} values in its norm and {} in its matrix; give {} and {}",
                    projection.norm.size(), projection.matrix.size(), geometry.hidden, matrix_values(geometry)));
  }
  return geometry.taps.size() > 1 && packed_projection_bytes(geometry) <= kMaxProjectionBytes;
}

std::size_t pack_projection(const Projection& projection, std::uint64_t offset, MutableBytes to) {
  std::size_t copied = 0;
  for (Bytes part : parts_of(projection)) {
    const std::size_t skipped = std::min<std::uint64_t>(offset, part.size());
    offset -= skipped;
    part = part.subspan(skipped, std::min(part.size() - skipped, to.size() - copied));
    copy_bytes(part, to.subspan(copied));
    copied += part.size();
  }
  return copied;
}

Projection unpack_projection(Bytes packed, const Geometry& geometry) {
  const auto* const norm = reinterpret_cast<const float*>(packed.data()) + 1;
  return {load<float>(packed),
          {norm, geometry.hidden},
          {reinterpret_cast<const std::uint16_t*>(norm + geometry.hidden), matrix_values(geometry)}};
}

std::uint32_t checksum_of(const Projection& projection) {
  uLong sum = 0;
  for (const Bytes part : parts_of(projection)) {
    sum = ::crc32_z(sum, reinterpret_cast<const Bytef*>(part.data()), part.size());
  }
  return static_cast<std::uint32_t>(sum);
}

}  // namespace dspark::protocol
