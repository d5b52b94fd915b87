#pragma once

#include "cli/flags.hpp"
#include "drafter/spec_flags.hpp"

namespace dspark::cli {

/// The geometry and identity flags, which a worker and the tools that talk to it share.
void declare_spec(Flags& flags, SpecFlags& spec, const Spec& defaults = {});

}  // namespace dspark::cli
