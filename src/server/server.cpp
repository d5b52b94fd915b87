// The public server: a worker, with what watches it and shows its state.
#include "dspark/server.hpp"

#include "ops/http_server.hpp"
#include "ops/metrics.hpp"
#include "ops/status_file.hpp"
#include "server/service.hpp"
#include "transport/server/network_transport.hpp"
#include "worker/worker.hpp"

namespace dspark {

struct Server::Parts {
  /// Without a transport, it makes the built-in one.
  Parts(const ServerOptions& given, Drafter& drafter, Transport* transport)
      : options(given), health(drafter, {options.step_timeout, options.on_drafter_dead, options.drafter_ready}) {
    if (transport == nullptr) transport = &network.emplace(options.network, server::dspark_service(figures));
    worker.emplace(drafter, *transport, figures, health, options.name, options.cpu, std::move(options.faults));
    if (!options.metrics.empty()) http.emplace(options.metrics, [this](std::string_view path) { return page(path); });
    // Last, so that a worker that fails to start leaves the file of a running one alone.
    if (!options.status_file.empty()) {
      status_file.emplace(options.status_file, endpoints(), [this] { return worker->dispatcher().stats(); });
    }
  }

  [[nodiscard]] std::vector<std::string> endpoints() const {
    return network ? network->endpoints() : std::vector<std::string>{};
  }

  [[nodiscard]] bool engine_connected() const { return figures.engine_scheme.get() != 0; }

  [[nodiscard]] ops::Page page(std::string_view path) const {
    const auto verdict = [](const std::string& trouble) {
      return trouble.empty() ? ops::Page{.text = "ok\n"} : ops::Page{"503 Service Unavailable", trouble + '\n'};
    };
    if (path == "/metrics")
      return {.text = ops::render_metrics(figures, health.unreadiness(engine_connected()).empty())};
    if (path == "/healthz") return verdict(health.permanent_failure());
    if (path == "/readyz") return verdict(health.unreadiness(engine_connected()));
    return {"404 Not Found", "there are /metrics, /healthz and /readyz\n"};
  }

  ServerOptions options;
  worker::Figures figures;
  std::optional<transport::NetworkTransport> network;
  // It outlives the worker, whose destructor waits for a drafter that may hang.
  worker::DrafterHealth health;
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
bool Server::engine_connected() const { return parts_->engine_connected(); }
void Server::inject(Faults faults) { parts_->worker->dispatcher().injector().replace(std::move(faults)); }

}  // namespace dspark
