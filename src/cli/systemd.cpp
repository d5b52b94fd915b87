#include "cli/systemd.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstdlib>

#include "base/fd.hpp"
#include "base/text.hpp"

namespace dspark::cli {
namespace {

std::string_view variable(const char* name) {
  const char* value = ::secure_getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

void notify_systemd(std::string_view state) {
  const std::string_view path = variable("NOTIFY_SOCKET");
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path) return;
  path.copy(address.sun_path, path.size());
  // This is how an abstract address is written.
  if (path.starts_with('@')) address.sun_path[0] = '\0';
  const Fd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ::sendto(socket.get(), state.data(), state.size(), MSG_NOSIGNAL, reinterpret_cast<const sockaddr*>(&address),
           static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size()));
}

bool systemd_is_watching() {
  return parse_number<std::uint64_t>(variable("WATCHDOG_USEC")).value_or(0) > 0 &&
         parse_number<pid_t>(variable("WATCHDOG_PID")).value_or(::getpid()) == ::getpid();
}

}  // namespace dspark::cli
