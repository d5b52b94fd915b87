#include "tools/serving.hpp"

#include <fmt/format.h>

#include <future>
#include <latch>
#include <thread>

#include "base/setting_error.hpp"
#include "tools/bare_connection.hpp"
#include "tools/rows.hpp"

namespace dspark::tools {
namespace {

class ServingEngine {
 public:
  ServingEngine(const Remote& remote, const ServingOptions& options, std::uint32_t number)
      : options_(&options),
        client_(client_options(remote, options, number)),
        traffic_(options.traffic, remote.spec.geometry, number) {
    await_session(client_, remote.timeout);
    client_.prefer_projected_rows();
    endpoint_ = await_session(client_, remote.timeout);
    // The values make no difference to the time, so nothing is really projected.
    std::ignore = client_.projection();
    rows_.resize(remote.spec.geometry.window * client_.row_format().row_bytes());
    fill_rows(rows_, number);
  }

  [[nodiscard]] const std::string& endpoint() const { return endpoint_; }
  [[nodiscard]] RowFormat format() { return client_.row_format(); }

  /// It keeps up its traffic until every engine is ready, so that all are measured under the whole load.
  ServingTraffic::Tally run(std::latch& warming_up) {
    while (!traffic_.is_in_full_swing()) step();
    for (warming_up.count_down(); !warming_up.try_wait();) step();
    traffic_.take_tally();
    for (const Time end = Clock::now() + options_->length; Clock::now() < end;) step();
    return traffic_.take_tally();
  }

 private:
  static ClientOptions client_options(const Remote& remote, const ServingOptions& options, std::uint32_t number) {
    ClientOptions client = remote.client_options(fmt::format("dsparkd-bench-{}", number));
    client.deadline = client.bulk_deadline = options.deadline;
    return client;
  }

  void step() {
    const Time began = Clock::now();
    const std::span<const Ask> asks = traffic_.step(client_, [this](std::uint32_t slot, Range positions) {
      const MutableBytes place = client_.append(slot, positions.begin, positions.size());
      copy_bytes(Bytes(rows_).first(place.size()), place);
    });
    std::this_thread::sleep_until(began + options_->step);
    const Time asked = Clock::now();
    const Round& round = client_.draft(asks);
    traffic_.take_round(round, Clock::now() - asked);
  }

  const ServingOptions* options_;
  Client client_;
  ServingTraffic traffic_;
  std::string endpoint_;
  std::vector<std::byte> rows_;
};

Spec spec_for(const Remote& remote, const ServingOptions& options) {
  BareConnection connection(remote);
  connection.connect();
  const std::optional<protocol::Offer> offer = connection.ask_offer();
  if (const std::uint32_t places = offer ? offer->max_engines : 1; options.engines > places) {
    throw SettingError({"engines"},
                       fmt::format("the worker has places for {} of the engines; raise its max_engines", places));
  }
  PartialSpec given = remote.given;
  if (options.requests) given.max_slots = options.requests;
  // A request may overshoot its answer by one round's drafts.
  const std::uint32_t positions = options.traffic.longest_prompt + 2 * options.traffic.answer_tokens + UINT8_MAX + 1;
  if (given.max_model_len.value_or(positions) < positions) {
    throw SettingError({"max_model_len"}, fmt::format("this traffic needs a max_model_len of at least {}", positions));
  }
  given.max_model_len = given.max_model_len.value_or(positions);
  return session_spec(given, offer);
}

}  // namespace

ServingReport::Line::Line(std::span<const ServingTraffic::Tally> tallies, Duration length) {
  std::vector<std::uint32_t> rounds;
  std::vector<Duration> waits;
  const double length_s = std::chrono::duration<double>(length).count();
  std::uint64_t drafted = 0;
  for (const ServingTraffic::Tally& tally : tallies) {
    asks += tally.asks;
    drafted += tally.drafted;
    tokens_per_s += static_cast<double>(tally.tokens) / length_s;
    rounds.insert(rounds.end(), tally.first_draft_rounds.begin(), tally.first_draft_rounds.end());
    waits.insert(waits.end(), tally.waits.begin(), tally.waits.end());
  }
  drafted_share = static_cast<double>(drafted) / static_cast<double>(asks);
  drafted_per_s = static_cast<double>(drafted) / length_s;
  wait = Latency(std::move(waits));
  if (rounds.empty()) return;
  std::ranges::sort(rounds);
  first_draft_p50 = rounds[(rounds.size() - 1) / 2];
  first_draft_p99 = rounds[(rounds.size() * 99 - 1) / 100];
}

ServingReport bench_serving(Remote remote, const ServingOptions& options) {
  remote.spec = spec_for(remote, options);
  std::vector<std::unique_ptr<ServingEngine>> engines(options.engines);
  for (std::uint32_t number = 0; number < options.engines; ++number) {
    engines[number] = std::make_unique<ServingEngine>(remote, options, number);
  }
  std::latch warming_up(options.engines);
  std::vector<std::future<ServingTraffic::Tally>> running(engines.size());
  std::ranges::transform(engines, running.begin(), [&](const auto& engine) {
    return std::async(std::launch::async, &ServingEngine::run, engine.get(), std::ref(warming_up));
  });
  std::vector<ServingTraffic::Tally> tallies(engines.size());
  std::ranges::transform(running, tallies.begin(), [](auto& future) { return future.get(); });

  ServingReport report{engines.front()->endpoint(),
                       remote.spec.geometry.max_slots,
                       engines.front()->format(),
                       {},
                       {tallies, options.length}};
  for (const ServingTraffic::Tally& tally : tallies) report.engines.emplace_back(std::span(&tally, 1), options.length);
  return report;
}

}  // namespace dspark::tools
