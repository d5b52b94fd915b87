#include "worker/stats.hpp"

namespace dspark::worker {

using nlohmann::json;

json drafter_figures(std::string_view drafter_json) {
  constexpr std::size_t kMaxDrafterBytes = 16 << 10;
  json parsed = drafter_json.size() <= kMaxDrafterBytes ? json::parse(drafter_json, nullptr, false) : json();
  return parsed.is_object() ? parsed : json::object();
}

void Stats::set_drafter_report(DrafterReport report) {
  if (report == drafter_report_) return;
  const std::lock_guard lock(mutex_);
  std::swap(drafter_report_, report);
}

DrafterReport Stats::drafter_report() {
  const std::lock_guard lock(mutex_);
  return drafter_report_;
}

std::size_t Stats::write_reply(std::uint32_t session, MutableBytes body) const {
  std::string text = render(drafter_report_.json, session);
  if (text.size() > body.size()) text = render({}, session);
  copy_bytes(std::as_bytes(std::span(text)), body);
  return text.size();
}

std::string Stats::render(std::string_view drafter_json, const json& session) const {
  json stats = drafter_figures(drafter_json);
  const Figures& figures = *figures_;
  const Counters& counters = figures.counters;
  stats["worker"] = name_;
  stats["session"] = session;
  stats["pooled_engines"] = figures.pooled_engines.get();
  stats["engines"] = json::array();
  for (const EngineFigures& engine : figures.engines) {
    if (engine.slots.get() == 0) continue;
    stats["engines"].push_back({{"name", engine.name()},
                                {"slots", engine.slots.get()},
                                {"steps", engine.steps.get()},
                                {"late_rounds", engine.late_rounds.get()},
                                {"shed_rounds", engine.shed_rounds.get()},
                                {"connected", engine.scheme.get() != 0}});
  }
  stats["uptime_s"] = static_cast<double>(whole_ms(Clock::now() - started_)) / 1000;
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
