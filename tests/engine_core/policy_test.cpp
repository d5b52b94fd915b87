// The policy on a fake clock, in an engine whose costs are formulas with noise.
#include "engine/policy.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>

#include "engine/fitted_deadline.hpp"

namespace dspark::engine {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t kDrafts = 7;

/// Qwen3-8B on an H100, by arithmetic.
double dense_ms(double requests, double tokens) { return 1 + std::max(6.06, 0.0252 * tokens) + 0.0604 * requests; }
/// Each further token reads more experts, until all are read.
double experts_ms(double requests, double tokens) { return 4 + 30 * (1 - std::exp(-tokens / 16)) + 0.03 * requests; }
double drafter_ms(double requests) { return 0.4 + std::max(1.59, 0.0413 * requests) + 0.0124 * requests; }

Duration from_ms(double ms) { return std::chrono::ceil<Duration>(std::chrono::duration<double, std::milli>(ms)); }

struct Draft {
  float confidence = 0;
  bool stands = false;
};

struct World {
  std::uint32_t requests = 1;
  std::function<double(double, double)> target_ms = dense_ms;
  double worker_slowdown = 1;
  /// From two uniform random numbers.
  std::function<Draft(float, float)> draft = [](float, float luck) { return Draft{0.8F, luck < 0.8F}; };
};

Draft useless(float /*kind*/, float /*luck*/) { return {0.9F, false}; }

struct Totals {
  double ms = 0;
  double written = 0;
  double run = 0;
  double undrafted_ms = 0;
  std::map<Cadence, int> steps;
  std::map<std::uint32_t, int> widths;

  [[nodiscard]] double rate() const { return written / ms; }
};

class Simulation {
 public:
  explicit Simulation(World initial, EngineOptions options = {.groups = {}})
      : world(std::move(initial)), policy_((options.max_drafts = kDrafts, options)) {}

  Totals run(int steps) {
    Totals totals;
    for (int i = 0; i < steps; ++i) step(totals);
    return totals;
  }

  World world;

 private:
  double noisy(double ms) { return ms * std::lognormal_distribution(0.0, 0.03)(random_); }

  /// Gives the round's time.
  double draft(std::uint32_t requests) {
    std::uniform_real_distribution<float> uniform;
    for (std::uint32_t i = 0; i < requests * kDrafts; ++i) {
      const float kind = uniform(random_);
      drafts_[i] = world.draft(kind, uniform(random_));
      chances_[i] = policy_.acceptance().chance(i % kDrafts, drafts_[i].confidence);
    }
    for (std::uint32_t i = 0; i < requests; ++i) offers_.push_back({std::span(chances_).subspan(i * kDrafts, kDrafts)});
    const double ms = noisy(drafter_ms(requests) * world.worker_slowdown);
    policy_.round_ended(offers_, requests, from_ms(ms));
    return ms;
  }

  /// Gives how many stood.
  std::uint32_t verify(std::size_t request, std::uint32_t count) {
    for (std::uint32_t place = 0; place < kDrafts; ++place) {
      const Draft& each = drafts_[request * kDrafts + place];
      policy_.acceptance().judge(place, each.confidence, each.stands);
      if (!each.stands || place == count) return place;
    }
    return kDrafts;
  }

  void step(Totals& totals) {
    const Cadence cadence = policy_.cadence();
    const std::uint32_t requests = cadence == Cadence::two_groups ? (world.requests + 1) / 2 : world.requests;
    offers_.clear();
    double round_ms = 0;
    std::uint32_t width = 0;
    if (cadence != Cadence::no_drafts) {
      round_ms = draft(requests);
      width = policy_.choose(offers_, requests);
    } else if (policy_.is_probing()) {
      draft(std::min(requests, Policy::kProbedRequests));
    }
    std::uint32_t tokens = requests;
    std::uint32_t kept = requests;
    for (std::size_t i = 0; i < offers_.size(); ++i) {
      tokens += std::max(offers_[i].count, width);
      kept += verify(i, offers_[i].count);
    }
    const double target_ms = noisy(world.target_ms(requests, tokens));
    const double period_ms = cadence == Cadence::two_groups ? std::max(target_ms, round_ms) : target_ms + round_ms;
    now_ += from_ms(period_ms);
    const StepTime time{requests, tokens, from_ms(target_ms), true, now_};
    const Gain gain = policy_.gain_of(time, {requests, tokens, kept}, world.requests);
    policy_.step_ran(time, world.requests);
    totals.undrafted_ms += std::chrono::duration<double, std::milli>(gain.undrafted).count();
    totals.ms += period_ms;
    totals.written += kept;
    totals.run += tokens;
    ++totals.steps[cadence];
    ++totals.widths[tokens % requests == 0 ? tokens / requests - 1 : UINT32_MAX];
  }

  Policy policy_;
  std::mt19937 random_{1};
  Time now_;
  std::array<Draft, 256 * kDrafts> drafts_;
  std::array<float, 256 * kDrafts> chances_{};
  std::vector<Offer> offers_;
};

double plain_rate(const World& world) { return world.requests / world.target_ms(world.requests, world.requests); }

/// With the best fixed number of drafts, each of which stands with this chance.
double best_fixed_rate(const World& world, std::uint32_t groups, double chance = 0.8) {
  const double requests = static_cast<double>(world.requests) / groups;
  double best = 0;
  for (std::uint32_t drafts = 0; drafts <= kDrafts; ++drafts) {
    const double target = world.target_ms(requests, requests * (1 + drafts));
    const double period = groups == 1 ? target + drafter_ms(requests) : std::max(target, drafter_ms(requests));
    best = std::max(best, requests * (1 - std::pow(chance, 1 + drafts)) / (1 - chance) / period);
  }
  return best;
}

class AtSize : public testing::TestWithParam<std::uint32_t> {};
INSTANTIATE_TEST_SUITE_P(Policy, AtSize, testing::Values(1, 8, 32, 64, 128, 256));

TEST_P(AtSize, TheEstimatedGainIsNearTheTrueOne) {
  for (const World& world :
       {World{GetParam()}, World{GetParam(), experts_ms}, World{.requests = GetParam(), .draft = useless}}) {
    Simulation simulation(world);
    simulation.run(200);
    const Totals totals = simulation.run(3000);
    const double true_gain = totals.rate() / plain_rate(world);
    EXPECT_NEAR(totals.undrafted_ms / totals.ms, true_gain, 0.1 * true_gain);
  }
}

TEST_P(AtSize, ItFindsTheBestGroupsAndNumberOfDrafts) {
  const World world{GetParam()};
  Simulation simulation(world);
  simulation.run(200);
  const double best = std::max(best_fixed_rate(world, 1), GetParam() > 1 ? best_fixed_rate(world, 2) : 0);
  EXPECT_GT(simulation.run(6000).rate(), 0.97 * best);
}

TEST_P(AtSize, UselessDraftsCostNextToNothingAndGoodOnesAreTakenUpAgain) {
  Simulation simulation({.requests = GetParam(), .draft = useless});
  const Totals first = simulation.run(500);
  EXPECT_LT(first.run / first.written, 1.1);
  EXPECT_GT(simulation.run(4000).rate(), 0.99 * plain_rate(simulation.world));
  simulation.world = {GetParam()};
  simulation.run(700);
  EXPECT_GT(simulation.run(1000).rate(), 0.95 * best_fixed_rate(simulation.world, 1));
  simulation.world.draft = useless;
  const Totals last = simulation.run(1000);
  EXPECT_LT(last.run / last.written, 1.2);
}

TEST_P(AtSize, AWorkerThatIsTooSlowCostsLittle) {
  Simulation simulation({.requests = GetParam(), .worker_slowdown = 20});
  EXPECT_GT(simulation.run(5000).rate(), 0.97 * plain_rate(simulation.world));
}

TEST(Policy, ATargetWithExpertsKeepsOneGroup) {
  Simulation simulation({.requests = 64, .target_ms = experts_ms});
  EXPECT_LT(simulation.run(3000).steps[Cadence::two_groups], 60);
}

TEST(Policy, TheGroupsFollowTheLoad) {
  Simulation simulation({256});
  for (const auto& [requests, cadence] : {std::pair(256U, Cadence::two_groups), std::pair(8U, Cadence::one_group),
                                          std::pair(256U, Cadence::two_groups), std::pair(1U, Cadence::one_group)}) {
    simulation.world.requests = requests;
    EXPECT_GT(simulation.run(1000).steps[cadence], 850) << requests;
  }
}

TEST(Policy, ConfidencesCountByWhatTheyTurnOutToMean) {
  const auto rate_with = [](float of_good, float of_bad) {
    const auto draft = [=](float kind, float luck) {
      return kind < 0.7F ? Draft{of_good, luck < 0.95F} : Draft{of_bad, luck < 0.1F};
    };
    Simulation simulation({.requests = 256, .draft = draft}, {});
    simulation.run(200);
    return simulation.run(500).rate();
  };
  const double honest = rate_with(0.95F, 0.1F);
  const double absent = rate_with(0, 0);
  EXPECT_GT(honest, 1.1 * absent);
  EXPECT_GT(rate_with(0.1F, 0.95F), 0.98 * honest);
  EXPECT_GT(absent, 0.97 * best_fixed_rate({256}, 1, 0.695));
}

TEST(Policy, SmallStepsKeepToTheWidthsThatHaveGraphs) {
  const auto draft = [](float, float luck) { return Draft{0.5F, luck < 0.6F}; };
  Simulation simulation({.requests = 64, .draft = draft}, {.graph_requests = {256, 0, 0, 128, 0, 0, 0, 64}});
  Totals totals = simulation.run(1000);
  EXPECT_EQ(totals.widths[0] + totals.widths[3] + totals.widths[7], 1000);
  EXPECT_GT(totals.widths[3], 900);
}

TEST(StepCost, AStepThatWasSlowForAnotherReasonCountsForLittle) {
  StepCost cost;
  cost.add(8, 64, 10);
  for (int step = 0; step < 40; ++step) {
    const double tokens = 8 + step % 8 * 100;
    cost.add(8, tokens, dense_ms(8, tokens) / 1000);
  }
  for (const double tokens : {8, 64, 500}) EXPECT_NEAR(1000 * cost.seconds(8, tokens) / dense_ms(8, tokens), 1, 0.05);
}

TEST(FittedDeadline, FollowsRecentRoundsAndStartsOverAfterAMiss) {
  FittedDeadline deadline(5s);
  EXPECT_EQ(deadline.get(), 5s);
  deadline.met(100ms);
  EXPECT_EQ(deadline.get(), 450ms);
  for (int round = 0; round < 32; ++round) deadline.met(1ms);
  EXPECT_EQ(deadline.get(), 54ms);
  deadline.forget();
  EXPECT_EQ(deadline.get(), 5s);
}

}  // namespace
}  // namespace dspark::engine
