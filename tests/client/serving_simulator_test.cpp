// Engines with serving traffic on one real worker, on a fake clock. The drafter costs what a GPU is reckoned to, and
// checks that it holds every row of each window that it drafts from.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <list>

#include "client/direct_link.hpp"
#include "client/driver.hpp"
#include "client/simulated_background.hpp"
#include "tools/serving.hpp"

namespace dspark::test {
namespace {

using namespace std::chrono_literals;
using Milliseconds = std::chrono::duration<double, std::milli>;

struct Scenario {
  std::uint32_t engines = 1;
  std::uint32_t requests = 256;
  Duration step = 25ms;
  /// Of all the drafter's costs.
  double slowness = 1;
  double store_call_ms = 0.1;
  std::uint32_t window = 2048;
  tools::TrafficShape traffic = {};
};

struct Outcomes {
  tools::ServingReport::Line total;
  double least_share = 1;
  std::uint64_t late_rounds = 0;
  std::uint64_t shed_rounds = 0;
  std::uint64_t timeouts = 0;
};

/// A row is its position and the number of its request, so that a stale or foreign one shows.
using Row = std::array<std::uint16_t, 2>;

class StandIn final : public Drafter {
 public:
  StandIn(const Scenario& scenario, Time& clock)
      : scenario_(scenario), clock_(&clock), rings_(256, std::vector<Row>(scenario.window)) {}

  [[nodiscard]] Spec spec() const override {
    return {
        .geometry = {
            .hidden = 2, .taps = {0}, .window = scenario_.window, .num_spec = 7, .max_slots = 256, .max_rows = 2048}};
  }

  void step(const Batch& batch) override {
    double drafts = 0;
    for (const Entry& entry : batch.entries) {
      std::vector<Row>& ring = rings_[entry.slot];
      for (std::uint32_t i = 0; i < entry.row_count; ++i) {
        ring[(entry.first_pos + i) % ring.size()] = load<Row>(batch.rows, (entry.first_row + i) * sizeof(Row));
      }
      if (entry.wanted == 0) continue;
      ++drafts;
      // Every position in turn, since checking whole windows each time would take minutes.
      const Row newest = ring[(entry.range.end - 1) % ring.size()];
      for (std::int64_t at = entry.range.begin + ++checks_ % 61; at < entry.range.end; at += 61) {
        if (ring[at % ring.size()] != Row{static_cast<std::uint16_t>(at), newest[1]}) ++wrong_rows;
      }
      if (entry.range.size() != std::min<std::int64_t>(entry.anchor_pos, scenario_.window)) ++wrong_rows;
    }
    const double drafting_ms =
        drafts == 0 ? scenario_.store_call_ms : 0.4 + std::max(1.59, 0.0413 * drafts) + 0.0084 * drafts;
    const double storing_ms = 0.001 * static_cast<double>(batch.rows.size()) / sizeof(Row);
    *clock_ += std::chrono::duration_cast<Duration>(Milliseconds(scenario_.slowness * (drafting_ms + storing_ms)));
  }

  std::uint64_t wrong_rows = 0;

 private:
  Scenario scenario_;
  Time* clock_;
  std::vector<std::vector<Row>> rings_;
  std::int64_t checks_ = 0;
};

class TrafficEngine final : private SimulatedBackground {
 public:
  TrafficEngine(const ClientOptions& options, const Scenario& scenario, DirectWorker& worker, const Time& clock,
                std::uint64_t seed)
      : SimulatedBackground(options, seed),
        traffic(scenario.traffic, options.spec.geometry, seed),
        step_(scenario.step),
        worker_(&worker),
        clock_(&clock),
        next_round_(clock + scenario.step * (seed % 16) / 16),
        slots_(options.spec, 1),
        driver_(options, slots_, *this) {}

  void tick() {
    connect_if_due();
    if (asked_at_) {
      const Round* const round = driver_.poll(now());
      if (round == nullptr) return;
      timeouts += round->drafts.front().outcome == Outcome::timeout ? 1 : 0;
      traffic.take_round(*round, now() - *std::exchange(asked_at_, {}));
      next_round_ = now() + step_;
    }
    if (now() < next_round_) return;
    const auto asks = traffic.step(slots_, [this](std::uint32_t slot, Range positions) {
      const MutableBytes rows = slots_.append(slot, positions.begin, positions.size());
      for (std::uint32_t i = 0; i < positions.size(); ++i) {
        store(
            rows, i * sizeof(Row),
            Row{static_cast<std::uint16_t>(positions.begin + i), static_cast<std::uint16_t>(slots_[slot].generation)});
      }
    });
    driver_.begin(asks, asked_at_.emplace(now()), true);
  }

  tools::ServingTraffic traffic;
  std::uint64_t timeouts = 0;

 private:
  [[nodiscard]] Time now() const override { return *clock_; }
  std::vector<std::string> find_workers() override { return {"simulated"}; }
  transport::Dialed dial(const std::string& endpoint, MessageLimits /*limits*/, Duration /*timeout*/) override {
    return {std::make_unique<DirectLink>(*worker_, [this] { return now(); }), endpoint};
  }

  Duration step_;
  DirectWorker* worker_;
  const Time* clock_;
  Time next_round_;
  std::optional<Time> asked_at_;
  client::Slots slots_;
  client::Driver driver_;
};

Outcomes simulate(const Scenario& scenario, Duration length = 6s) {
  constexpr Duration kTick = 100us;
  set_log_level("off");
  Time now{1h};
  // It runs ahead of the engines' while the drafter works.
  Time worker_clock = now;
  StandIn drafter(scenario, worker_clock);
  DirectWorker worker(drafter, scenario.engines, [&] { return worker_clock; });
  ClientOptions options{.spec = drafter.spec(), .bulk_deadline = ClientOptions{}.deadline};
  options.spec.geometry.max_slots = scenario.requests / scenario.engines;
  std::list<TrafficEngine> engines;
  for (std::uint64_t seed = 1; seed <= scenario.engines; ++seed)
    engines.emplace_back(options, scenario, worker, now, seed);

  const auto run_for = [&](Duration span) {
    for (const Time end = now + span; now < end; now += kTick) {
      worker_clock = std::max(worker_clock, now);
      for (TrafficEngine& engine : engines) engine.tick();
      while (worker_clock < now + kTick && worker.has_work()) worker.take_turn();
    }
    std::vector<tools::ServingTraffic::Tally> tallies;
    for (TrafficEngine& engine : engines) tallies.push_back(engine.traffic.take_tally());
    return tallies;
  };
  while (!std::ranges::all_of(engines, [](const TrafficEngine& engine) { return engine.traffic.is_in_full_swing(); }))
    run_for(1s);
  const std::vector<tools::ServingTraffic::Tally> tallies = run_for(length);

  Outcomes outcomes{{tallies, length}};
  for (const auto& tally : tallies)
    outcomes.least_share =
        std::min(outcomes.least_share, tools::ServingReport::Line({&tally, 1}, length).drafted_share);
  for (const worker::EngineFigures& figures : worker.figures().engines) {
    outcomes.late_rounds += figures.late_rounds.get();
    outcomes.shed_rounds += figures.shed_rounds.get();
  }
  for (const TrafficEngine& engine : engines) outcomes.timeouts += engine.timeouts;
  EXPECT_EQ(drafter.wrong_rows, 0);
  const auto& total = outcomes.total;
  fmt::print(
      "{:2} engines, steps of {:3} ms, slowness {}: {:.1f} % drafted, {:.1f} % at least, {:.0f} a second, first by "
      "round {}, waits of {:.1f} and {:.1f} ms, {} late, {} shed\n",
      scenario.engines, whole_ms(scenario.step), scenario.slowness, 100 * total.drafted_share,
      100 * outcomes.least_share, total.drafted_per_s, total.first_draft_p99, total.wait.quantile_us(0.5) / 1000,
      total.wait.quantile_us(0.99) / 1000, outcomes.late_rounds, outcomes.shed_rounds);
  return outcomes;
}

class Serving : public testing::TestWithParam<std::uint32_t> {};

/// One round of all 256 requests, with its prompts, is 22 ms of the drafter's time at best.
TEST_P(Serving, BelowCapacityNearlyEveryAskIsDraftedAndPromptsSoon) {
  const Outcomes outcomes = simulate({.engines = GetParam(), .step = GetParam() == 1 ? 17ms : 25ms});
  EXPECT_GE(outcomes.total.drafted_share, 0.98);
  EXPECT_LE(outcomes.total.first_draft_p99, 3);
  EXPECT_EQ(outcomes.timeouts + outcomes.late_rounds + outcomes.shed_rounds, 0);
}

TEST_P(Serving, PastCapacityTheRateHoldsAndEveryEngineGetsItsShare) {
  double peak = 0;
  for (const Duration step : {25ms, 15ms, 8ms}) {
    const Outcomes outcomes = simulate({.engines = GetParam(), .step = step}, 3s);
    peak = std::max(peak, outcomes.total.drafted_per_s);
    EXPECT_GT(outcomes.total.drafted_per_s, 0.9 * peak);
    EXPECT_GT(outcomes.least_share, outcomes.total.drafted_share / 2);
  }
}

TEST_P(Serving, ADrafterThatCannotKeepTheDeadlineShedsEvenlyAndIsSeldomLate) {
  constexpr double kSlowness = 6, kBestRate = 256 / (0.022 * kSlowness);
  const Outcomes outcomes = simulate({.engines = GetParam(), .slowness = kSlowness});
  EXPECT_GT(outcomes.shed_rounds, 0);
  EXPECT_LT(outcomes.timeouts, 3 * GetParam());
  EXPECT_GT(outcomes.total.drafted_per_s, kBestRate / 2);
  EXPECT_GT(outcomes.least_share, outcomes.total.drafted_share / 2);
}

TEST_P(Serving, LongWindowsAndAHighFixedCostOfStoringStarveNobody) {
  const Outcomes outcomes =
      simulate({.engines = GetParam(), .requests = 64, .step = 40ms, .store_call_ms = 2, .window = 8192});
  EXPECT_GE(outcomes.total.drafted_share, 0.97);
  EXPECT_LE(outcomes.total.first_draft_p99, 4);
  EXPECT_EQ(outcomes.timeouts, 0);
}

INSTANTIATE_TEST_SUITE_P(Engines, Serving, testing::Values(1, 8, 32));

}  // namespace
}  // namespace dspark::test
