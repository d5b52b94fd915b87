#include "tools/bench.hpp"

#include <thread>

#include "base/setting_error.hpp"
#include "base/text.hpp"
#include "tools/bare_connection.hpp"
#include "tools/progress_line.hpp"
#include "tools/rows.hpp"

namespace dspark::tools {
namespace {

struct Sample {
  Duration total{};
  std::optional<Duration> worker = {};
  /// Spent on making the round possible, which is no part of the schedule.
  Duration setup{};
};

std::vector<Shape> usual_shapes(const Geometry& geometry) {
  const std::uint32_t window = std::min(geometry.window, geometry.max_rows);
  std::vector<Shape> shapes(1);
  for (Shape shape : {Shape{1, 1}, Shape{1, 6}, Shape{4, 5}, Shape{1, window}, Shape{4, window}}) {
    shape.rows = std::min(shape.rows, window);
    shape.requests = std::min({shape.requests, geometry.max_slots, geometry.max_rows / shape.rows});
    if (std::ranges::count(shapes, shape) == 0) shapes.push_back(shape);
  }
  return shapes;
}

void require_fit(Shape shape, const Spec& spec) {
  const Geometry& geometry = spec.geometry;
  if (shape.requests > geometry.max_slots || shape.rows > geometry.window ||
      shape.requests * shape.rows > geometry.max_rows) {
    throw ConfigError(fmt::format("the shape {} does not fit {} slots, a window of {} and {} rows in a step",
                                  shape.name(), geometry.max_slots, geometry.window, geometry.max_rows));
  }
  if (shape.requests > 0 && geometry.window + shape.rows > spec.max_model_len) {
    throw SettingError({"max_model_len"}, fmt::format("the shape {} needs a max_model_len of at least {}", shape.name(),
                                                      geometry.window + shape.rows));
  }
}

/// Requests that decode for ever, from full windows.
class Decoders {
 public:
  Decoders(Client& client, const Remote& remote, Shape shape)
      : client_(&client), spec_(&remote.spec), rows_(shape.rows), position_(remote.spec.max_model_len) {
    for (std::uint32_t slot = 0; slot < shape.requests; ++slot) {
      asks_.push_back({.slot = slot, .anchor_token = 0, .sample = remote.mode == Mode::sampled, .seed = slot});
    }
  }

  Sample round() {
    const Duration setup = position_ + rows_ > spec_->max_model_len ? start_over() : Duration{};
    // The ring still holds the values of the prefill, and making rows is the engine's cost.
    for (const Ask& ask : asks_) client_->append(ask.slot, position_, rows_);
    position_ += rows_;
    const Time start = Clock::now();
    const Round& round = client_->draft(asks_);
    const Duration total = Clock::now() - start;
    require_drafts(*client_, round);
    return {total, std::chrono::microseconds{round.worker_us}, setup};
  }

 private:
  Duration start_over() {
    const Time start = Clock::now();
    position_ = spec_->geometry.window;
    for (const Ask& ask : asks_) {
      fill_rows(client_->append(ask.slot, 0, spec_->geometry.window), ask.slot);
      draft_caught_up(*client_, ask);
    }
    return Clock::now() - start;
  }

  Client* client_;
  const Spec* spec_;
  std::uint32_t rows_;
  std::int64_t position_;
  std::vector<Ask> asks_;
};

template <typename TakeSample>
BenchReport::Result measure(Shape shape, const BenchOptions& options, TakeSample take_sample) {
  ProgressLine progress;
  BenchReport::Result result;
  std::vector<Duration> worker;
  std::vector<Duration> rest;
  for (std::uint32_t i = 0; i < options.warmup; ++i) take_sample();
  Time start = Clock::now();
  Time due = start;
  for (std::uint32_t i = 0; i < options.rounds; ++i) {
    progress.show("{}: round {} of {}", shape.name(), i + 1, options.rounds);
    due += options.cadence;
    const Duration late = std::max(Clock::now() - due, Duration{});
    if (late > Duration{} && options.cadence > Duration{}) ++result.late_rounds;
    // An engine that falls behind does not catch up in a burst, so neither does a closed loop.
    if (!options.open_loop) due += late;
    std::this_thread::sleep_until(due);
    const Sample sample = take_sample();
    start += sample.setup;
    due += sample.setup;
    const Duration total = result.samples.emplace_back(options.open_loop ? sample.total + late : sample.total);
    if (!sample.worker) continue;
    worker.push_back(*sample.worker);
    rest.push_back(total - *sample.worker);
  }
  result.rounds_per_s = options.rounds / std::chrono::duration<double>(Clock::now() - start).count();
  result.shape = shape;
  result.total = Latency(result.samples);
  result.worker = Latency(std::move(worker));
  result.rest = Latency(std::move(rest));
  return result;
}

BenchReport::Result time_shape(Shape shape, const Remote& remote, const BenchOptions& options) {
  if (shape.requests == 0) {
    BareConnection connection(remote);
    connection.connect();
    return measure(shape, options, [&] { return Sample{connection.ping()}; });
  }
  Client client(remote.client_options("dsparkd-bench"));
  await_session(client, remote.timeout);
  for (std::uint32_t slot = 0; slot < shape.requests; ++slot) client.admit(slot);
  Decoders decoders(client, remote, shape);
  BenchReport::Result result = measure(shape, options, [&] { return decoders.round(); });
  result.row_bytes = shape.requests * shape.rows * RowFormat::of(remote.spec.geometry).row_bytes();
  return result;
}

}  // namespace

Shape Shape::parse(std::string_view text) {
  if (text == "ping") return {};
  const auto [left, right] = split_once(text, 'x');
  const Shape shape{parse_number<std::uint32_t>(left).value_or(0), parse_number<std::uint32_t>(right).value_or(0)};
  if (shape.requests == 0 || shape.rows == 0) throw ConfigError("give ping or REQUESTSxROWS, such as 4x5");
  return shape;
}

std::string Shape::name() const { return requests == 0 ? "ping" : fmt::format("{}x{}", requests, rows); }

BenchReport bench(Remote remote, const BenchOptions& options) {
  BenchReport report;
  report.began = std::chrono::system_clock::now();
  report.options = options;
  report.mode = remote.mode;
  {
    // The client would keep trying until the timeout, where this says at once that nobody is there.
    BareConnection connection(remote);
    report.endpoint = connection.connect();
    report.scheme = connection.link().scheme();
    report.path = connection.link().path();
    report.spec = remote.spec = session_spec(remote.given, connection.ask_offer());
  }
  // Each shape connects anew, and all must be timed on one transport.
  if (!transport::Endpoint::parse(remote.endpoint).scheme) {
    remote.endpoint = fmt::format("{}://{}", to_string(report.scheme), remote.endpoint);
  }
  const std::vector<Shape> shapes = options.shapes.empty() ? usual_shapes(remote.spec.geometry) : options.shapes;
  for (const Shape shape : shapes) require_fit(shape, remote.spec);

  const RetryCounters retries(report.path);
  try {
    for (const Shape shape : shapes) report.results.push_back(time_shape(shape, remote, options));
  } catch (const std::runtime_error& error) {
    if (report.results.empty()) throw;
    report.error = fmt::format("at the shape {}: {}", shapes[report.results.size()].name(), error.what());
  }
  report.retries = retries.since_start();
  return report;
}

}  // namespace dspark::tools
