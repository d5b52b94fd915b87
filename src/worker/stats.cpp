#include "worker/stats.hpp"

#include <nlohmann/json.hpp>

namespace dspark::worker {

std::string render_stats(const Figures& figures, std::string_view name, Duration uptime,
                         std::string_view drafter_json) {
  using nlohmann::json;
  constexpr std::size_t kMaxDrafterBytes = 16 << 10;
  json stats = drafter_json.size() <= kMaxDrafterBytes ? json::parse(drafter_json, nullptr, false) : json();
  if (!stats.is_object()) stats = json::object();

  const Counters& counters = figures.counters;
  stats["worker"] = name;
  // Whoever knows a session's id can speak in it, so engines that share a worker are not told each other's.
  stats["session"] = counters.session.get() == 0 || figures.engines.size() > 1 ? json() : json(counters.session.get());
  stats["pooled_engines"] = figures.pooled_engines.get();
  stats["engines"] = json::array();
  for (const EngineFigures& engine : figures.engines) {
    if (engine.slots.get() == 0) continue;
    stats["engines"].push_back({{"name", engine.name()},
                                {"slots", engine.slots.get()},
                                {"steps", engine.steps.get()},
                                {"connected", engine.scheme.get() != 0}});
  }
  stats["uptime_s"] = static_cast<double>(whole_ms(uptime)) / 1000;
  stats["worker_us_p50"] = figures.worker_us.quantile(0.5);
  stats["worker_us_p99"] = figures.worker_us.quantile(0.99);
  for_each_counter(figures, [&](const char* key, std::uint64_t value, bool /*is_failure*/) { stats[key] = value; });
  for (std::size_t k = 1; k < counters.n_out.size(); ++k) {
    if (counters.n_out[k].get() > 0) stats["n_out_" + std::to_string(k)] = counters.n_out[k].get();
  }
  return stats.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace dspark::worker
