#pragma once

#include "dspark/client.hpp"
#include "protocol/hello.hpp"

namespace dspark::tools {

/// The worker that a tool talks to.
struct Remote {
  std::string endpoint;
  std::string key_file;
  /// What the user gave of the spec, and all of it once the worker has been asked.
  PartialSpec given;
  Spec spec;
  Mode mode = Mode::greedy;
  bool take_over = false;
  /// For connecting, and for each reply.
  std::chrono::microseconds timeout = std::chrono::seconds{10};

  [[nodiscard]] ClientOptions client_options(std::string name) const;
};

/// The spec for a tool's session: the given fields, and the worker's own for the rest. `offer` is nothing for a worker
/// that cannot tell them, which is then taken to have the defaults. Throws ConfigError for a bad geometry.
Spec session_spec(const PartialSpec& given, const std::optional<protocol::Offer>& offer);

/// Waits for the session and gives the endpoint in use. Throws std::runtime_error with the cause.
std::string await_session(Client& client, std::chrono::microseconds timeout);

/// Asks until the worker has all of the slot's rows. Throws std::runtime_error unless that gives drafts.
const Round& draft_caught_up(Client& client, const Ask& ask);

/// Throws std::runtime_error unless every ask got drafts.
void require_drafts(Client& client, const Round& round);

}  // namespace dspark::tools
