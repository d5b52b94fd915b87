#pragma once

#include <string>

namespace dspark::server {

/// An `on_drafter_dead` for programs that own their process: it logs the reason and exits with status 3. A hung
/// drafter cannot be joined, and may hold Python's lock, so nothing is torn down.
[[noreturn]] void exit_for_failed_drafter(const std::string& reason);

}  // namespace dspark::server
