// The public server: a worker, with what watches it and shows its state.
#include "dspark/server.hpp"

#include <thread>

#include "ops/http_server.hpp"
#include "ops/metrics.hpp"
#include "ops/status_file.hpp"
#include "server/options.hpp"
#include "server/service.hpp"
#include "transport/server/network_transport.hpp"
#include "worker/worker.hpp"

namespace dspark {

struct Server::Parts {
  /// Without a transport, it makes the built-in one.
  Parts(const ServerOptions& given, Drafter& drafter, Transport* transport)
      : options(server::completed(given)),
        figures(options.max_engines),
        health(drafter, {options.step_timeout, options.on_drafter_dead, &figures.drafter_restarts}) {
    if (transport == nullptr) transport = &network.emplace(options.network, server::dspark_service(figures));
    worker.emplace(drafter, *transport, figures, health, options.name, options.cpu, std::move(options.faults));
    if (!options.metrics.empty())
      http.emplace(options.metrics, transport::AllowList(options.metrics_allow),
                   [this](std::string_view path) { return page(path); });
    // A scrape never wakes the data thread. A status file has the figures refreshed anyway.
    if (http && options.status_file.empty()) {
      refresher.emplace("dspark-figures", std::chrono::seconds{5}, [this] { worker->refresh_drafter_stats(); });
    }
    // Last, so that a worker that fails to start leaves the file of a running one alone.
    if (!options.status_file.empty()) {
      status_file.emplace(options.status_file, endpoints(), [this] { return worker->stats(); });
    }
  }

  [[nodiscard]] std::vector<std::string> endpoints() const {
    return network ? network->endpoints() : std::vector<std::string>{};
  }

  [[nodiscard]] std::string unreadiness() {
    return worker->dispatcher().sessions().is_draining() ? "the worker is draining"
                                                         : health.unreadiness(figures.engine_connected());
  }

  [[nodiscard]] ops::Page page(std::string_view path) {
    const auto verdict = [](const std::string& trouble) {
      return trouble.empty() ? ops::Page{.text = "ok\n"} : ops::Page{"503 Service Unavailable", trouble + '\n'};
    };
    if (path == "/metrics")
      return {.text =
                  ops::render_metrics(figures, unreadiness().empty(), worker->dispatcher().stats().drafter_report())};
    if (path == "/healthz") return verdict(health.permanent_failure());
    if (path == "/readyz") return verdict(unreadiness());
    return {"404 Not Found", "there are /metrics, /healthz and /readyz\n"};
  }

  ServerOptions options;
  worker::Figures figures;
  std::optional<transport::NetworkTransport> network;
  // It outlives the worker, whose destructor waits for a drafter that may hang.
  worker::DrafterHealth health;
  std::optional<worker::Worker> worker;
  std::optional<ops::StatusFile> status_file;
  std::optional<Ticker> refresher;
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
std::string Server::stats() const { return parts_->worker->stats(); }
bool Server::engine_connected() const { return parts_->figures.engine_connected(); }

void Server::drain(std::chrono::milliseconds timeout) {
  const Time deadline = Clock::now() + timeout;
  parts_->worker->dispatcher().sessions().drain();
  while (parts_->figures.pooled_engines.get() > 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds{10});
  }
}

void Server::inject(Faults faults) { parts_->worker->dispatcher().injector().replace(std::move(faults)); }

}  // namespace dspark
