// The public server: a worker, with what watches it and shows its state.
#include "dspark/server.hpp"

#include "ops/http_server.hpp"
#include "ops/metrics.hpp"
#include "ops/status_file.hpp"
#include "ops/watchdog.hpp"
#include "transport/network_transport.hpp"
#include "worker/worker.hpp"

namespace dspark {

struct Server::Parts {
  /// Without a transport, it makes the built-in one.
  Parts(const ServerOptions& given, Drafter& drafter, Transport* transport) : options(given) {
    if (transport == nullptr) transport = &network.emplace(options.network, worker::dspark_service(figures));
    if (options.on_drafter_dead) watchdog.emplace(figures, options.step_timeout, options.on_drafter_dead);
    worker.emplace(drafter, *transport, figures, options.name, options.cpu, std::move(options.faults));
    if (!options.metrics.empty()) http.emplace(options.metrics, [this](std::string_view path) { return page(path); });
    // Last, so that a worker that fails to start leaves the file of a running one alone.
    if (!options.status_file.empty()) {
      status_file.emplace(options.status_file, endpoints(), [this] { return worker->dispatcher().stats(); });
    }
  }

  [[nodiscard]] std::vector<std::string> endpoints() const {
    return network ? network->endpoints() : std::vector<std::string>{};
  }

  /// Empty if the worker can be expected to draft.
  [[nodiscard]] std::string find_unreadiness() const {
    // As many as open a client's breaker.
    constexpr std::uint64_t kFruitlessSteps = 3;
    if (options.drafter_ready && !options.drafter_ready()) return "the drafter is restarting";
    // Only for a while, because a load balancer sends no further HELLO to a worker that is not ready.
    const Time refused_at{Duration{static_cast<std::int64_t>(figures.session_refused_at_ns.get())}};
    if (refused_at != Time{} && Clock::now() - refused_at < std::chrono::seconds{10}) {
      return "the drafter failed to begin a session";
    }
    if (figures.engine_scheme.get() != 0 && figures.fruitless_steps_in_a_row.get() >= kFruitlessSteps) {
      return "the drafter is failing every entry";
    }
    return ops::find_drafter_death(figures, options.step_timeout);
  }

  [[nodiscard]] ops::Page page(std::string_view path) const {
    const auto verdict = [](const std::string& trouble) {
      return trouble.empty() ? ops::Page{.text = "ok\n"} : ops::Page{"503 Service Unavailable", trouble + '\n'};
    };
    if (path == "/metrics") return {.text = ops::render_metrics(figures, find_unreadiness().empty())};
    if (path == "/healthz") return verdict(ops::find_drafter_death(figures, options.step_timeout));
    if (path == "/readyz") return verdict(find_unreadiness());
    return {"404 Not Found", "there are /metrics, /healthz and /readyz\n"};
  }

  ServerOptions options;
  worker::Figures figures;
  std::optional<transport::NetworkTransport> network;
  // It outlives the worker, whose destructor waits for a drafter that may hang.
  std::optional<ops::Watchdog> watchdog;
  std::optional<worker::Worker> worker;
  std::optional<ops::StatusFile> status_file;
  std::optional<ops::HttpServer> http;
};

Server::Server(const ServerOptions& options, Drafter& drafter)
    : parts_(std::make_unique<Parts>(options, drafter, nullptr)) {}

Server::Server(const ServerOptions& options, Drafter& drafter, Transport& transport)
    : parts_(std::make_unique<Parts>(options, drafter, &transport)) {}

Server::~Server() = default;

std::uint16_t Server::port() const { return parts_->network ? parts_->network->port() : 0; }
std::vector<std::string> Server::endpoints() const { return parts_->endpoints(); }
std::uint16_t Server::metrics_port() const { return parts_->http ? parts_->http->port() : 0; }
std::string Server::stats() const { return parts_->worker->dispatcher().stats(); }
bool Server::engine_connected() const { return parts_->figures.engine_scheme.get() != 0; }
void Server::inject(Faults faults) { parts_->worker->dispatcher().injector().replace(std::move(faults)); }

}  // namespace dspark
