// The drafter that needs no weights: it proposes what followed the last time that the request's text ended this way.
#pragma once

#include <memory>

#include "dspark/drafter.hpp"

namespace dspark {

/// The given fields, and for the others what suits any target. Throws ConfigError.
Spec lookup_spec(const PartialSpec& given);
std::unique_ptr<Drafter> make_lookup_drafter(const PartialSpec& given);

}  // namespace dspark
