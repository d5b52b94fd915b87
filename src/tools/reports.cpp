#include "tools/reports.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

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

/// The endpoint that was timed, or each shape's if they differ.
std::string timed_endpoints(const BenchReport& report, std::string_view separator) {
  const std::string& first = report.results.front().endpoint;
  if (std::ranges::all_of(report.results, [&](const auto& result) { return result.endpoint == first; })) return first;
  std::vector<std::string> each;
  for (const BenchReport::Result& result : report.results) each.push_back(result.shape.name() + ": " + result.endpoint);
  return fmt::format("{}", fmt::join(each, separator));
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

std::string to_text(const BenchReport& report, bool with_histograms) {
  std::string text = fmt::format("{}\n\n{:<8} {:>9}  {:<6}", timed_endpoints(report, "\n"), "shape", "bytes", "in us");
  for (const auto& [name, fraction] : kQuantiles) text += fmt::format(" {:>9}", name);
  text += '\n';
  for (const BenchReport::Result& result : report.results) {
    text += fmt::format("{:<8} {:>9}  total {}\n", result.shape.name(), result.row_bytes, quantile_cells(result.total));
    if (result.worker.count() == 0) continue;
    text += fmt::format("{0:20}worker{1}\n{0:20}rest  {2}\n", "", quantile_cells(result.worker),
                        quantile_cells(result.rest));
  }
  if (!with_histograms) return text;
  for (const BenchReport::Result& result : report.results) {
    text += fmt::format("\n{}\n{}", result.shape.name(), histogram_text(result.total));
  }
  return text;
}

std::string to_json(const BenchReport& report) {
  Json shapes = Json::array();
  for (const BenchReport::Result& result : report.results) {
    Json histogram = Json::array();
    for (const auto& [below_us, count] : result.total.histogram()) {
      histogram.push_back({{"below_us", below_us}, {"count", count}});
    }
    shapes.push_back({{"shape", result.shape.name()},
                      {"endpoint", result.endpoint},
                      {"bytes", result.row_bytes},
                      {"rounds", result.total.count()},
                      {"total_us", quantiles_json(result.total)},
                      {"worker_us", quantiles_json(result.worker)},
                      {"rest_us", quantiles_json(result.rest)},
                      {"histogram", histogram}});
  }
  return dump({{"endpoint", timed_endpoints(report, "; ")}, {"shapes", shapes}});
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
