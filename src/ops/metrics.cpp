#include "ops/metrics.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "transport/medium.hpp"

namespace dspark::ops {
namespace {

std::string heading(std::string_view name, std::string_view type, std::string_view help) {
  return fmt::format("# HELP dsparkd_{0} {2}\n# TYPE dsparkd_{0} {1}\n", name, type, help);
}

template <typename Number>
std::string single(std::string_view name, std::string_view type, std::string_view help, Number value) {
  return heading(name, type, help) + fmt::format("dsparkd_{} {}\n", name, value);
}

/// For text that is not our own. Different texts give different values, or two series would become one.
std::string label_value(std::string_view untrusted) {
  std::string value;
  // The text format wants each backslash doubled.
  for (const char each : printable(untrusted, R"("\)")) value.append(each == '\\' ? 2 : 1, each);
  return value;
}

std::string step_times(const Histogram& worker_us) {
  constexpr double kUsPerSecond = 1e6;
  constexpr std::uint32_t kLastEdgeUs = 1U << 24;
  std::string text =
      heading("step_seconds", "histogram", "Time from a STEP's arrival to its reply, queueing included.");
  for (std::uint32_t edge_us = 1; edge_us <= kLastEdgeUs; edge_us *= 2) {
    text += fmt::format("dsparkd_step_seconds_bucket{{le=\"{}\"}} {}\n", edge_us / kUsPerSecond,
                        worker_us.count_below(edge_us));
  }
  return text + fmt::format(
                    "dsparkd_step_seconds_bucket{{le=\"+Inf\"}} {0}\n"
                    "dsparkd_step_seconds_count {0}\ndsparkd_step_seconds_sum {1}\n",
                    worker_us.count(), static_cast<double>(worker_us.sum()) / kUsPerSecond);
}

std::string engine_transport(const worker::Figures& figures) {
  std::string text = heading("engine_connected", "gauge", "1 for a transport that an engine is connected by.");
  for (const transport::SchemeInfo& scheme : transport::schemes()) {
    const bool in_use = std::ranges::any_of(figures.engines, [&](const worker::EngineFigures& engine) {
      return engine.scheme.get() == static_cast<std::uint64_t>(scheme.id) + 1;
    });
    text += fmt::format("dsparkd_engine_connected{{transport=\"{}\"}} {:d}\n", scheme.name, in_use);
  }
  return text;
}

std::string each_engine(const worker::Figures& figures) {
  std::string slots = heading("engine_slots", "gauge", "The slots that an engine has reserved.");
  std::string up = heading("engine_up", "gauge", "1 while an engine that has slots is connected.");
  std::string steps = heading("engine_steps_total", "counter", "The steps of all that have had this place.");
  std::string late = heading("engine_late_rounds_total", "counter", "Those of them answered after their deadline.");
  std::string shed =
      heading("engine_shed_rounds_total", "counter", "Those in which there was no time for some drafts.");
  std::string verified = heading("engine_verified_rounds_total", "counter", "Their rounds that verified drafts.");
  std::string accepted = heading("engine_accepted_drafts_total", "counter", "The drafts that those accepted.");
  for (std::size_t place = 0; place < figures.engines.size(); ++place) {
    const worker::EngineFigures& engine = figures.engines[place];
    if (engine.slots.get() == 0) continue;
    const std::string labels = fmt::format(R"({{place="{}",engine="{}"}})", place, label_value(engine.name()));
    slots += fmt::format("dsparkd_engine_slots{} {}\n", labels, engine.slots.get());
    up += fmt::format("dsparkd_engine_up{} {:d}\n", labels, engine.scheme.get() != 0);
    steps += fmt::format("dsparkd_engine_steps_total{} {}\n", labels, engine.steps.get());
    late += fmt::format("dsparkd_engine_late_rounds_total{} {}\n", labels, engine.late_rounds.get());
    shed += fmt::format("dsparkd_engine_shed_rounds_total{} {}\n", labels, engine.shed_rounds.get());
    verified += fmt::format("dsparkd_engine_verified_rounds_total{} {}\n", labels, engine.verified_rounds.get());
    accepted += fmt::format("dsparkd_engine_accepted_drafts_total{} {}\n", labels, engine.accepted_drafts.get());
  }
  return single("max_engines", "gauge", "The engines that it has places for.", figures.engines.size()) + slots + up +
         steps + late + shed + verified + accepted;
}

std::string accepted_length(const worker::Counters& counters) {
  const auto rounds = static_cast<double>(counters.verified.rounds_with_at_least(1));
  return single("accepted_length", "gauge",
                "Mean tokens per verified round since the start, the target's own included.",
                rounds == 0 ? 0 : 1 + static_cast<double>(counters.accepted.drafts()) / rounds);
}

std::string each_position(const worker::Counters& counters) {
  std::string verified = heading("position_verified_total", "counter", "Drafts verified at a position, from 1.");
  std::string accepted = heading("position_accepted_total", "counter", "Drafts accepted at a position, from 1.");
  for_each_position(counters, [&](std::size_t position, std::uint64_t verified_count, std::uint64_t accepted_count) {
    verified += fmt::format("dsparkd_position_verified_total{{position=\"{}\"}} {}\n", position, verified_count);
    accepted += fmt::format("dsparkd_position_accepted_total{{position=\"{}\"}} {}\n", position, accepted_count);
  });
  return verified + accepted;
}

std::string info(const Identity& identity, const nlohmann::json& drafter_figures) {
  // The native drafter calls it the one, and the PyTorch drafter the other.
  const nlohmann::json weights = drafter_figures.value("weights", drafter_figures.value("dtype", nlohmann::json()));
  return heading("info", "gauge", "The program's version, and the identity and format of the drafter's weights.") +
         fmt::format("dsparkd_info{{version=\"{}\",identity=\"{}\",weights=\"{}\"}} 1\n", DSPARK_VERSION,
                     to_hex(identity), weights.is_string() ? label_value(weights.get<std::string>()) : "");
}

std::string drafters_own(const nlohmann::json& figures) {
  std::string text = heading("drafter_figure", "gauge", "A number that the drafter reports, up to 5 s old.");
  for (const auto& [name, value] : figures.items()) {
    if (!value.is_number() && !value.is_boolean()) continue;
    text += fmt::format("dsparkd_drafter_figure{{name=\"{}\"}} {}\n", label_value(name),
                        value.is_number() ? value.dump()
                        : value == true   ? "1"
                                          : "0");
  }
  return text;
}

}  // namespace

std::string render_metrics(const worker::Figures& figures, bool ready, const worker::DrafterReport& drafter) {
  const nlohmann::json drafter_figures = worker::drafter_figures(drafter.json);
  std::string failures = heading("failures_total", "counter", "Refused messages and failed entries.");
  std::string totals;
  for_each_counter(figures, [&](const std::string& name, std::uint64_t count, bool is_failure) {
    if (is_failure) {
      failures += fmt::format("dsparkd_failures_total{{reason=\"{}\"}} {}\n", name, count);
    } else {
      totals += single(name + "_total", "counter", "As " + name + " in STATS.", count);
    }
  });
  return failures + single("ready", "gauge", "1 if /readyz answers 200.", ready ? 1 : 0) +
         step_times(figures.worker_us) + engine_transport(figures) + each_engine(figures) +
         accepted_length(figures.counters) + each_position(figures.counters) + info(drafter.identity, drafter_figures) +
         drafters_own(drafter_figures) + totals;
}

}  // namespace dspark::ops
