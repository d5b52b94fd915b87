#include "worker/stats.hpp"

namespace dspark::worker {

using nlohmann::json;

json drafter_figures(std::string_view drafter_json) {
  constexpr std::size_t kMaxDrafterBytes = 16 << 10;
  json parsed = drafter_json.size() <= kMaxDrafterBytes ? json::parse(drafter_json, nullptr, false) : json();
  return parsed.is_object() ? parsed : json::object();
}

std::string render_stats(const Figures& figures, std::string_view name, Duration uptime, std::string_view drafter_json,
                         std::optional<std::uint32_t> session) {
  json stats = drafter_figures(drafter_json);
  const Counters& counters = figures.counters;
  stats["worker"] = name;
  stats["session"] = session ? json(*session) : json();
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
  stats["verified_by_position"] = stats["accepted_by_position"] = json::array();
  for_each_position(counters, [&](std::size_t /*position*/, std::uint64_t verified, std::uint64_t accepted) {
    stats["verified_by_position"].push_back(verified);
    stats["accepted_by_position"].push_back(accepted);
  });
  for (std::size_t k = 1; k < counters.n_out.size(); ++k) {
    if (counters.n_out[k].get() > 0) stats["n_out_" + std::to_string(k)] = counters.n_out[k].get();
  }
  return stats.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace dspark::worker
