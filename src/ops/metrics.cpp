#include "ops/metrics.hpp"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <limits>

#include "dspark/transport.hpp"

namespace dspark::ops {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;

/// The family's type decides which of the two values is written.
ClientMetric reading(double value, std::vector<ClientMetric::Label> labels = {}) {
  ClientMetric metric;
  metric.label = std::move(labels);
  metric.counter.value = metric.gauge.value = value;
  return metric;
}

MetricFamily step_times(const Histogram& worker_us) {
  constexpr double kSecondsPerUs = 1e-6;
  constexpr std::uint32_t kLastEdgeUs = 1U << 24;
  ClientMetric metric;
  ClientMetric::Histogram& histogram = metric.histogram;
  for (std::uint32_t edge_us = 1; edge_us <= kLastEdgeUs; edge_us *= 2) {
    histogram.bucket.push_back({worker_us.count_below(edge_us), edge_us * kSecondsPerUs});
  }
  histogram.sample_count = worker_us.count();
  histogram.sample_sum = static_cast<double>(worker_us.sum()) * kSecondsPerUs;
  histogram.bucket.push_back({histogram.sample_count, std::numeric_limits<double>::infinity()});
  return {"dsparkd_step_seconds", "Time from receiving a STEP to sending its reply.", MetricType::Histogram, {metric}};
}

MetricFamily engine_transport(const worker::Figures& figures) {
  MetricFamily family{
      "dsparkd_engine_connected", "1 for the transport of the session's connection.", MetricType::Gauge, {}};
  const std::uint64_t in_use = figures.engine_scheme.get();
  for (const Scheme scheme : {Scheme::tcp, Scheme::o1tcp, Scheme::o1rdma, Scheme::rdma}) {
    family.metric.push_back(reading(in_use == static_cast<std::uint64_t>(scheme) + 1 ? 1 : 0,
                                    {{"transport", std::string(to_string(scheme))}}));
  }
  return family;
}

MetricFamily accepted_length(const worker::Counters& counters) {
  const auto rounds = static_cast<double>(counters.verified_rounds.get());
  return {"dsparkd_accepted_length",
          "Mean tokens per verified round since the start, the target's own included.",
          MetricType::Gauge,
          {reading(rounds == 0 ? 0 : 1 + static_cast<double>(counters.accepted_drafts.get()) / rounds)}};
}

}  // namespace

std::string render_metrics(const worker::Figures& figures, bool ready) {
  std::vector<MetricFamily> families = {
      {"dsparkd_failures_total", "Refused messages and failed entries.", MetricType::Counter, {}},
      {"dsparkd_ready", "1 if /readyz answers 200.", MetricType::Gauge, {reading(ready ? 1 : 0)}},
      step_times(figures.worker_us),
      engine_transport(figures),
      accepted_length(figures.counters)};
  for_each_counter(figures, [&](const std::string& name, std::uint64_t count, bool is_failure) {
    const auto value = static_cast<double>(count);
    if (is_failure) {
      families.front().metric.push_back(reading(value, {{"reason", name}}));
    } else {
      families.push_back(
          {"dsparkd_" + name + "_total", "As " + name + " in STATS.", MetricType::Counter, {reading(value)}});
    }
  });
  const prometheus::TextSerializer text;
  return static_cast<const prometheus::Serializer&>(text).Serialize(families);
}

}  // namespace dspark::ops
