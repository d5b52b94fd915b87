#include "protocol/row_format.hpp"

namespace dspark {

void RowFormat::pack(Bytes states_in, std::span<const std::int32_t> tokens, MutableBytes rows) const {
  if (!has_token) return copy_bytes(states_in, rows);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    copy_bytes(states_in.subspan(i * states_bytes, states_bytes), rows.subspan(i * row_bytes()));
    store(rows, i * row_bytes() + states_bytes, tokens[i]);
  }
}

std::uint32_t protocol::payload_kind_of(const RowFormat& format) {
  return (format.states == RowFormat::States::taps ? kPayloadBf16Taps : kPayloadProjected) |
         (format.has_token ? kPayloadHasToken : 0);
}

RowFormat protocol::row_format_for(const Hello& hello, const Geometry& geometry, bool offers_projection) {
  const bool projects = offers_projection && (hello.payload_kind & ~kPayloadHasToken) == kPayloadProjected;
  return RowFormat::of(geometry, projects ? RowFormat::States::projection : RowFormat::States::taps);
}

}  // namespace dspark
