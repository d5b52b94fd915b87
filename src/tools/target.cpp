#include "tools/target.hpp"

#include <fmt/format.h>

namespace dspark::tools {

ClientOptions Target::client_options(std::string name) const {
  return {.endpoint = endpoint,
          .spec = spec,
          .mode = mode,
          .name = std::move(name),
          .deadline = timeout,
          .bulk_deadline = timeout,
          .connect_timeout = timeout};
}

std::string await_session(Client& client, std::chrono::microseconds timeout) {
  ClientStatus status = client.wait_ready(timeout);
  if (!status.connected) throw std::runtime_error(status.detail);
  return std::move(status.detail);
}

void require_drafts(Client& client, const Round& round) {
  for (const Drafts& drafts : round.drafts) {
    if (drafts.outcome == Outcome::drafted) continue;
    throw std::runtime_error(
        fmt::format("a round ended in {}: {}", to_string(drafts.outcome), client.status().last_failure));
  }
}

}  // namespace dspark::tools
