#pragma once

#include "cli/flags.hpp"
#include "protocol/spec_fields.hpp"

namespace dspark::cli {

/// The geometry and identity flags, which a worker and the tools that talk to it share.
void declare_spec(Flags& flags, PartialSpec& given, const Spec& defaults = {});

}  // namespace dspark::cli
