#pragma once

#include "dspark/client.hpp"

namespace dspark::tools {

/// The worker that a tool talks to.
struct Target {
  std::string endpoint;
  Spec spec;
  Mode mode = Mode::greedy;
  /// For connecting, and for each reply.
  std::chrono::microseconds timeout = std::chrono::seconds{10};

  [[nodiscard]] ClientOptions client_options(std::string name) const;
};

/// Waits for the session and gives the endpoint in use. Throws std::runtime_error with the cause.
std::string await_session(Client& client, std::chrono::microseconds timeout);

/// Throws std::runtime_error unless every ask got drafts.
void require_drafts(Client& client, const Round& round);

}  // namespace dspark::tools
