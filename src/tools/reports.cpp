#include "tools/reports.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/utsname.h>

#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "protocol/spec_fields.hpp"
#include "protocol/spec_json.hpp"

namespace dspark::tools {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array<std::pair<const char*, double>, 4> kQuantiles = {
    {{"p50", 0.5}, {"p99", 0.99}, {"p99.9", 0.999}, {"max", 1}}};

std::string dump(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

/// A worker's STATS are not ours to trust: what is no JSON object of modest depth becomes a string.
Json parse_stats(const std::string& text) {
  constexpr int kMaxDepth = 16;
  const Json stats = Json::parse(
      text, [](int depth, Json::parse_event_t, const Json&) { return depth < kMaxDepth; }, false);
  return stats.is_object() ? stats : Json(printable(text));
}

Json quantiles_json(const Latency& latency) {
  Json json;
  if (latency.count() == 0) return json;
  for (const auto& [name, fraction] : kQuantiles) json[name] = latency.quantile_us(fraction);
  return json;
}

std::string quantile_cells(const Latency& latency) {
  std::string cells;
  for (const auto& [name, fraction] : kQuantiles) cells += fmt::format(" {:9.1f}", latency.quantile_us(fraction));
  return cells;
}

std::string histogram_text(const Latency& latency) {
  constexpr std::size_t kWidth = 40;
  const std::vector<Latency::Bin> bins = latency.histogram();
  const std::size_t tallest = std::ranges::max(bins, {}, &Latency::Bin::count).count;
  std::string text;
  for (const auto& [below_us, count] : bins) {
    if (count == 0) continue;
    const std::size_t width = (count * kWidth + tallest - 1) / tallest;
    text += fmt::format("  < {:>8} us {:>8} {}\n", below_us, count, std::string(width, '#'));
  }
  return text;
}

std::string offer_text(const protocol::Offer& offer) {
  const Spec& spec = offer.spec;
  std::string text;
  protocol::for_each_field(
      [&](const auto& field) { text += fmt::format("\n{:<16} {}", field.name, protocol::to_text(field.in(spec))); });
  return text + fmt::format("\n{:<16}{}{}{}{}", "offers", spec.offers_greedy ? " greedy" : "",
                            spec.offers_sampling ? " sampled" : "", spec.offers_margins ? " margins" : "",
                            offer.accepts_smaller_window ? " smaller-windows" : "");
}

std::string pace_text(const BenchReport::Result& result, const BenchOptions& options) {
  if (result.late_rounds == 0) return "";
  return fmt::format("{}: {} of {} rounds began late, and the rate was {:.1f} a second for {:.1f}{}\n",
                     result.shape.name(), result.late_rounds, result.total.count(), result.rounds_per_s,
                     1000 / in_ms(options.cadence), options.open_loop ? "" : "; --open-loop counts that delay");
}

std::string retries_text(const BenchReport& report) {
  if (report.path.device.empty()) return "";
  std::vector<std::string> risen;
  for (const auto& [name, count] : report.retries) {
    if (count > 0) risen.push_back(fmt::format("{} {}", name, count));
  }
  if (risen.empty()) risen.emplace_back(report.retries.empty() ? "its driver does not count them" : "none");
  return fmt::format("Retries on {} port {}: {}\n", report.path.device, report.path.port, fmt::join(risen, ", "));
}

std::string comparison_text(const Comparison& comparison) {
  return fmt::format("{:<8} {} {:9.1f} us, baseline {:9.1f}{}\n", comparison.shape.name(), comparison.quantile,
                     comparison.now_us, comparison.before_us, comparison.has_regressed ? "  REGRESSED" : "");
}

Json shape_json(const BenchReport::Result& result, bool with_samples) {
  Json json = {{"shape", result.shape.name()},
               {"bytes", result.row_bytes},
               {"rounds", result.total.count()},
               {"late_rounds", result.late_rounds},
               {"rounds_per_s", result.rounds_per_s},
               {"total_us", quantiles_json(result.total)},
               {"worker_us", quantiles_json(result.worker)},
               {"rest_us", quantiles_json(result.rest)}};
  for (const auto& [name, fraction] : kJudgedQuantiles) {
    const auto [lowest_us, highest_us] = quantile_range(result.samples, fraction);
    json["range_us"][name] = {lowest_us, highest_us};
  }
  for (const auto& [below_us, count] : result.total.histogram()) {
    json["histogram"].push_back({{"below_us", below_us}, {"count", count}});
  }
  if (!with_samples) return json;
  Json& samples_us = json["samples_us"];
  for (const Duration sample : result.samples) samples_us.push_back(in_us(sample));
  return json;
}

/// What a reader needs to repeat a run, or to tell why two differ.
Json circumstances_json(const BenchReport& report) {
  utsname host{};
  ::uname(&host);
  const BenchOptions& options = report.options;
  return {{"time", fmt::format("{:%FT%TZ}", fmt::gmtime(std::chrono::system_clock::to_time_t(report.began)))},
          {"version", DSPARK_VERSION},
          {"host", {{"name", host.nodename}, {"kernel", host.release}, {"machine", host.machine}}},
          {"settings",
           {{"rounds", options.rounds},
            {"warmup", options.warmup},
            {"cadence_ms", in_ms(options.cadence)},
            {"open_loop", options.open_loop},
            {"sampled", report.mode == Mode::sampled},
            {"spec", protocol::spec_to_json(report.spec)}}},
          {"endpoint", report.endpoint},
          {"transport", to_string(report.scheme)},
          {"mtu_bytes", report.path.mtu_bytes > 0 ? Json(report.path.mtu_bytes) : Json()}};
}

std::string_view name_of(HammerReport::Verdict verdict) {
  return std::array{"clean", "corrupt", "bad_baseline", "worker_lost"}.at(static_cast<std::size_t>(verdict));
}

}  // namespace

std::string to_text(const ProbeReport& report) {
  std::string text = fmt::format("{}\n{} pings, in us:", report.endpoint, report.ping.count());
  for (const auto& [name, fraction] : kQuantiles) {
    text += fmt::format("  {} {:.1f}", name, report.ping.quantile_us(fraction));
  }
  if (report.offer) text += offer_text(*report.offer);
  if (!report.session) return text + '\n';
  return text + fmt::format("\ndrafted [{}] in {} us of the worker's time\n{}\n", fmt::join(report.session->ids, ", "),
                            report.session->worker_us, dump(parse_stats(report.session->stats_json), 2));
}

std::string to_json(const ProbeReport& report) {
  Json json = {{"endpoint", report.endpoint}, {"pings", report.ping.count()}, {"ping_us", quantiles_json(report.ping)}};
  if (report.offer) json.update(Json(protocol::offer_to_json(*report.offer)));
  if (const auto& session = report.session) {
    json["draft"] = {{"ids", session->ids}, {"confidences", session->confidences}, {"worker_us", session->worker_us}};
    json["stats"] = parse_stats(session->stats_json);
  }
  return dump(json);
}

std::string to_text(const BenchReport& report, std::span<const Comparison> comparisons, bool with_histograms) {
  std::string text = fmt::format("{}\n\n{:<8} {:>9}  {:<6}", report.endpoint, "shape", "bytes", "in us");
  for (const auto& [name, fraction] : kQuantiles) text += fmt::format(" {:>9}", name);
  text += '\n';
  for (const BenchReport::Result& result : report.results) {
    text += fmt::format("{:<8} {:>9}  total {}\n", result.shape.name(), result.row_bytes, quantile_cells(result.total));
    if (result.worker.count() == 0) continue;
    text += fmt::format("{0:20}worker{1}\n{0:20}rest  {2}\n", "", quantile_cells(result.worker),
                        quantile_cells(result.rest));
  }
  std::string remarks = retries_text(report);
  for (const BenchReport::Result& result : report.results) {
    if (with_histograms) text += fmt::format("\n{}\n{}", result.shape.name(), histogram_text(result.total));
    remarks += pace_text(result, report.options);
  }
  for (const Comparison& comparison : comparisons) remarks += comparison_text(comparison);
  return remarks.empty() ? text : text + '\n' + remarks;
}

std::string to_json(const BenchReport& report, std::span<const Comparison> comparisons, bool with_samples) {
  Json json = circumstances_json(report);
  if (!report.path.device.empty()) {
    json.update({{"device", report.path.device}, {"port", report.path.port}, {"retries", report.retries}});
  }
  for (const BenchReport::Result& result : report.results) json["shapes"].push_back(shape_json(result, with_samples));
  for (const Comparison& comparison : comparisons) {
    json["baseline"].push_back({{"shape", comparison.shape.name()},
                                {"quantile", comparison.quantile},
                                {"before_us", comparison.before_us},
                                {"now_us", comparison.now_us},
                                {"regressed", comparison.has_regressed}});
  }
  if (!report.error.empty()) json["error"] = report.error;
  return dump(json);
}

std::string to_text(const ServingReport& report) {
  constexpr double kUsPerMs = 1000;
  const auto row = [](std::string_view name, const ServingReport::Line& line) {
    return fmt::format("{:<6} {:>9} {:>7.1f} % {:>10.0f} {:>9.0f} {:>7} {:>4} {:>9.1f} {:>6.1f}\n", name, line.asks,
                       100 * line.drafted_share, line.drafted_per_s, line.tokens_per_s, line.first_draft_p50,
                       line.first_draft_p99, line.wait.quantile_us(0.5) / kUsPerMs,
                       line.wait.quantile_us(0.99) / kUsPerMs);
  };
  std::string text = fmt::format("{}\n{} requests in each engine, and rows of {} bytes\n\n", report.endpoint,
                                 report.requests, report.format.row_bytes());
  text += fmt::format("{:>60} {:>16}\n", "first draft", "wait, in ms");
  text += "engine      asks   drafted  drafted/s  tokens/s     p50  p99       p50    p99\n";
  for (std::size_t i = 0; i < report.engines.size(); ++i) text += row(std::to_string(i), report.engines[i]);
  return report.engines.size() > 1 ? text + row("all", report.total) : text;
}

std::string to_json(const ServingReport& report) {
  const auto object = [](const ServingReport::Line& line) {
    return Json{{"asks", line.asks},
                {"drafted_share", line.drafted_share},
                {"drafted_per_s", line.drafted_per_s},
                {"tokens_per_s", line.tokens_per_s},
                {"first_draft_round", {{"p50", line.first_draft_p50}, {"p99", line.first_draft_p99}}},
                {"wait_us", quantiles_json(line.wait)}};
  };
  Json json = {{"endpoint", report.endpoint}, {"requests", report.requests}, {"row_bytes", report.format.row_bytes()}};
  json["total"] = object(report.total);
  for (const ServingReport::Line& line : report.engines) json["engines"].push_back(object(line));
  return dump(json);
}

std::string to_text(const HammerReport& report) {
  std::string text = report.endpoint + '\n';
  if (report.verdict != HammerReport::Verdict::clean) {
    text += fmt::format("The last actions:\n  {}\nIn {} of seed {}: {}\n", fmt::join(report.actions, "\n  "),
                        report.stage, report.seed, report.cause);
  }
  return text + fmt::format("{}: {} rounds checked with seed {}; {} drafts, {} against the hash; {} outages\n",
                            name_of(report.verdict), report.rounds_checked, report.seed, report.tally.drafts,
                            report.tally.drafts_hashed, report.tally.outages);
}

std::string to_json(const HammerReport& report) {
  Json json = {{"verdict", name_of(report.verdict)},
               {"endpoint", report.endpoint},
               {"seed", report.seed},
               {"rounds_checked", report.rounds_checked},
               {"drafts", report.tally.drafts},
               {"drafts_hashed", report.tally.drafts_hashed},
               {"outages", report.tally.outages}};
  if (report.verdict != HammerReport::Verdict::clean) {
    json.update({{"stage", report.stage}, {"error", report.cause}, {"actions", report.actions}});
  }
  return dump(json);
}

}  // namespace dspark::tools
