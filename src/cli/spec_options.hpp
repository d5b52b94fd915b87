#pragma once

#include "cli/flags.hpp"
#include "protocol/spec_fields.hpp"

namespace dspark::cli {

/// The geometry and identity flags, which a worker and the tools that talk to it share. Without defaults, the
/// help says that the values are the worker's.
void declare_spec(Flags& flags, PartialSpec& given, const std::optional<Spec>& defaults = Spec{});

}  // namespace dspark::cli
