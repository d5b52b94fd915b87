// The child's side of the child protocol, from the attach line on.
#pragma once

#include "drafter/child/lines.hpp"
#include "drafter/child/mailbox.hpp"

namespace dspark::child {

void send_report(const Report& report);

/// Reports the drafter ready, takes the worker's memory, and serves calls until the worker closes the control socket.
/// Throws if the drafter's `prepare` does.
void host_drafter(Drafter& drafter, std::uint64_t generation, Duration spin);

}  // namespace dspark::child
