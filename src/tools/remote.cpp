#include "tools/remote.hpp"

#include <fmt/format.h>

#include "protocol/spec_fields.hpp"

namespace dspark::tools {

ClientOptions Remote::client_options(std::string name) const {
  return {.endpoint = endpoint,
          .spec = spec,
          .mode = mode,
          .name = std::move(name),
          .deadline = timeout,
          .bulk_deadline = timeout,
          .connect_timeout = timeout,
          .key_file = key_file,
          .take_over = take_over};
}

Spec session_spec(const PartialSpec& given, const std::optional<protocol::Offer>& offer) {
  // Few positions, since a worker that cannot tell its limit refuses a session that asks for more.
  constexpr std::uint32_t kModestModelLen = 4096;
  Spec spec = protocol::overlay(given, offer ? offer->spec_for_one_engine() : Spec{});
  if (!given.max_model_len)
    spec.max_model_len = std::min(spec.max_model_len, std::max(kModestModelLen, 2 * spec.geometry.window));
  spec.geometry.validate();
  return spec;
}

std::string await_session(Client& client, std::chrono::microseconds timeout) {
  ClientStatus status = client.wait_ready(timeout);
  if (!status.connected) throw std::runtime_error(status.detail);
  return std::move(status.detail);
}

const Round& draft_caught_up(Client& client, const Ask& ask) {
  for (;;) {
    const Round& round = client.draft({&ask, 1});
    if (round.drafts.front().outcome == Outcome::deferred) continue;
    require_drafts(client, round);
    return round;
  }
}

void require_drafts(Client& client, const Round& round) {
  for (const Drafts& drafts : round.drafts) {
    if (drafts.outcome == Outcome::drafted) continue;
    throw std::runtime_error(
        fmt::format("a round ended in {}: {}", to_string(drafts.outcome), client.status().last_failure));
  }
}

}  // namespace dspark::tools
