// A row format as a HELLO spells it.
#pragma once

#include "dspark/row_format.hpp"
#include "protocol/wire.hpp"

namespace dspark::protocol {

std::uint32_t payload_kind_of(const RowFormat& format);

/// The format that the HELLO asks for, as far as a drafter of this geometry takes it.
RowFormat row_format_for(const Hello& hello, const Geometry& geometry, bool offers_projection);

}  // namespace dspark::protocol
