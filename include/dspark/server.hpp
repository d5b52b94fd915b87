#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dspark/drafter.hpp"
#include "dspark/faults.hpp"
#include "dspark/network.hpp"
#include "dspark/transport.hpp"

namespace dspark {

struct ServerOptions {
  /// Clients see it in HELLO replies and STATS. At most 40 bytes.
  std::string name = "dsparkd";
  NetworkOptions network;
  /// Pins the data thread.
  std::optional<unsigned> cpu;
  /// In force from the first request.
  Faults faults;
  /// Empty for none.
  std::string status_file;
  /// HOST:PORT for /metrics, /healthz and /readyz. Empty for none.
  std::string metrics;
  /// The watchdog calls this, once and on its own thread, if a call to the drafter outlasts `step_timeout`, the drafter
  /// says that it is unhealthy, 20 steps or sessions in a row fail as a whole, or the caller's transport throws.
  std::function<void(const std::string& reason)> on_drafter_dead;
  std::chrono::milliseconds step_timeout{10'000};
  /// With 1, a HELLO may take the session from whoever has it. With up to 64, each engine reserves some of the slots.
  std::uint32_t max_engines = 1;
  /// The networks that may reach `metrics`, in CIDR notation. It may be empty only on loopback.
  std::vector<std::string> metrics_allow = {};
};

/// A dspark-v1 worker. It serves on threads of its own from construction to destruction, installs no signal handler
/// and never ends the process. Its methods may be called from any thread.
class DSPARK_EXPORT Server {
 public:
  /// Both throw ConfigError if it cannot start. The drafter and the transport must outlive the server.
  Server(const ServerOptions& options, Drafter& drafter);
  Server(const ServerOptions& options, Drafter& drafter, Transport& transport);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  /// Waits for the request in progress.
  ~Server();

  /// Of the first listen address. 0 on a transport of the caller's.
  [[nodiscard]] std::uint16_t port() const;
  [[nodiscard]] std::vector<std::string> endpoints() const;
  /// 0 without metrics.
  [[nodiscard]] std::uint16_t metrics_port() const;

  /// What STATS gives, except that the drafter's own figures are from the call before.
  [[nodiscard]] std::string stats() const;
  /// Whether a connection that holds a session is open.
  [[nodiscard]] bool engine_connected() const;

  /// For good: /readyz fails, and the clients of a pool are told to move. Returns once they have, or at the timeout.
  void drain(std::chrono::milliseconds timeout);

  /// Replaces the faults in force, from the next request on.
  void inject(Faults faults);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace dspark
