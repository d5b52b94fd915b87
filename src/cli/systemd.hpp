// systemd's notification protocol, which is one datagram. libsystemd would bring several libraries into the wheel.
#pragma once

#include <string_view>

namespace dspark::cli {

/// Sends a line such as "READY=1". Does nothing unless systemd started this process and listens.
void notify_systemd(std::string_view state);

/// Whether systemd expects "WATCHDOG=1" from this process.
bool systemd_is_watching();

}  // namespace dspark::cli
