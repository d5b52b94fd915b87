#include "server/options.hpp"

#include "base/setting_error.hpp"
#include "ops/http_server.hpp"
#include "ops/status_file.hpp"
#include "transport/server/network_transport.hpp"
#include "worker/worker.hpp"

namespace dspark::server {

ServerOptions completed(ServerOptions options) {
  if (options.max_engines == 0 || options.max_engines > worker::kMaxEngines) {
    throw SettingError({"max_engines"},
                       fmt::format("max_engines is {}; give 1 to {}", options.max_engines, worker::kMaxEngines));
  }
  const std::uint32_t connections = transport::connection_limit(options.network, options.max_engines);
  options.network.max_connections = connections;
  if (options.max_engines > 1 && connections <= options.max_engines) {
    throw SettingError({"max_connections", "max_engines"},
                       fmt::format("{} connections leave no room beside {} engines; give more, or leave it out",
                                   connections, options.max_engines));
  }
  if (!options.metrics.empty() && options.metrics_allow.empty() &&
      !transport::HostPort::parse(options.metrics).is_loopback()) {
    throw SettingError({"metrics_allow"},
                       fmt::format("anyone who can reach {} could read the metrics, which no key covers; name the "
                                   "networks to allow",
                                   options.metrics));
  }
  return options;
}

std::size_t buffers_bytes(const ServerOptions& options, const Geometry& geometry) {
  const worker::Sizes sizes({geometry}, options.max_engines);
  return transport::locked_bytes(sizes.limits, transport::connection_limit(completed(options).network)) +
         sizes.rows_bytes();
}

void check_options(const ServerOptions& given) {
  const ServerOptions options = completed(given);
  transport::check_options(options.network);
  worker::check_options(options.name, options.cpu);
  std::ignore = transport::AllowList(options.metrics_allow);
  if (!options.metrics.empty()) ops::listen_for_http(options.metrics);
  if (!options.status_file.empty()) ops::check_status_path(options.status_file);
}

}  // namespace dspark::server
