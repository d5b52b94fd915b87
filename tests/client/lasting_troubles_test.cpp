// Troubles that do not pass, one at a time and on the simulator's clock: slow drafters, slow links, flapping peers.
#include <gmock/gmock.h>

#include "client/driver.hpp"
#include "client/simulated_world.hpp"
#include "drafter/hash_rule.hpp"

namespace dspark::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

/// An engine whose requests decode for ever, a round every 20 ms. Each draft must be the hash of the whole window.
class LastingTroubles : public testing::Test {
 protected:
  struct Tally {
    std::map<Outcome, int> outcomes;
    Duration waited{};
    Duration longest_wait{};

    int operator[](Outcome outcome) const { return outcomes.contains(outcome) ? outcomes.at(outcome) : 0; }
  };

  void start(std::uint32_t window, const Conditions& conditions) {
    options.spec.geometry.window = window;
    slots = std::make_unique<client::Slots>(options.spec, 1);
    world = std::make_unique<SimulatedWorld>(options, 1, census);
    world->calm_down();
    world->set_conditions(conditions);
    world->advance(1ms);
    driver = std::make_unique<client::Driver>(options, *slots, *world);
  }

  void admit(std::uint32_t slot, std::uint32_t prompt_rows) {
    slots->admit(slot);
    write(slot, prompt_rows);
    asks.push_back({.slot = slot, .anchor_token = 1});
  }

  void write(std::uint32_t slot, std::uint32_t row_count) {
    const std::int64_t first_pos = (*slots)[slot].held.end;
    const MutableBytes rows = slots->append(slot, first_pos, row_count);
    for (std::uint32_t i = 0; i < row_count; ++i) store(rows, i * sizeof first_pos, first_pos + i);
  }

  const Round& exchange(std::span<const Ask> these, Tally& tally) {
    world->advance(20ms);
    const Time began = world->now();
    driver->begin(these, began, true);
    const Round* round = nullptr;
    while ((round = driver->poll(world->now())) == nullptr) world->advance(500us);
    tally.waited += world->now() - began;
    tally.longest_wait = std::max(tally.longest_wait, world->now() - began);
    return *round;
  }

  /// Counts the outcomes of the slot that was admitted last.
  Tally decode(int rounds, std::uint32_t rows_a_round = 1) {
    Tally tally;
    for (int i = 0; i < rounds; ++i) {
      for (const Ask& ask : asks) write(ask.slot, rows_a_round);
      const Round& round = exchange(asks, tally);
      for (std::size_t j = 0; j < asks.size(); ++j) check(asks[j].slot, round.drafts[j]);
      ++tally.outcomes[round.drafts.back().outcome];
    }
    return tally;
  }

  void check(std::uint32_t slot, const Drafts& drafts) {
    if (drafts.outcome != Outcome::drafted) return;
    ++drafted_by_slot[slot];
    const Range window = (*slots)[slot].held;
    ASSERT_EQ(drafts.window_rows, window.size());
    WindowDigest digest;
    for (std::int64_t position = window.begin; position < window.end; ++position)
      digest.add_row(position, bytes_of(position));
    HashDrafts expected = digest.finish(1, window.end);
    expected.advance();
    ASSERT_EQ(drafts.ids.front(), expected.id(options.spec.geometry.vocab_size));
  }

  ClientOptions options{.spec = {.geometry = {.hidden = 4, .taps = {0}, .max_rows = 8192}}};
  Census census;
  std::unique_ptr<client::Slots> slots;
  std::unique_ptr<SimulatedWorld> world;
  std::unique_ptr<client::Driver> driver;
  std::vector<Ask> asks;
  std::map<std::uint32_t, int> drafted_by_slot;
};

TEST_F(LastingTroubles, AWindowThatOutlastsTheBulkDeadlineComesInPieces) {
  start(8192, {.per_row = 300us});
  admit(0, 8191);
  const Tally tally = decode(300);
  EXPECT_LE(tally[Outcome::timeout], 3);
  EXPECT_GE(tally[Outcome::drafted], 150);
}

TEST_F(LastingTroubles, ALinkThatIsTooSlowForAWindowCarriesItInPieces) {
  start(2048, {.link_per_row = 2ms});
  admit(0, 2047);
  // The first piece is so late that the client waits its whole connect timeout for the reply.
  EXPECT_LE(decode(100)[Outcome::timeout], 2);
  EXPECT_EQ(decode(60)[Outcome::drafted], 60);
}

TEST_F(LastingTroubles, APromptBesideDecodingHoldsUpNoRoundUnlessItIsAwaited) {
  start(4096, {.per_step = 1ms, .per_row = 20us});
  admit(0, 4000);
  EXPECT_EQ(decode(5)[Outcome::drafted], 5);
  admit(1, 4000);
  const Tally tally = decode(20);
  EXPECT_LT(tally.longest_wait, 20ms);
  EXPECT_THAT(tally[Outcome::deferred], testing::AllOf(testing::Ge(1), testing::Le(6)));
  EXPECT_EQ(drafted_by_slot[0], 25);
  admit(2, 4000);
  asks.back().awaited = true;
  EXPECT_EQ(decode(1)[Outcome::drafted], 1);
}

TEST_F(LastingTroubles, ALateReplyCostsNeitherTheConnectionNorALongPause) {
  start(128, {});
  admit(0, 10);
  for (const int late_in_a_row : {1, 1, 2, 3}) {
    decode(50);
    world->set_conditions({.per_drafting_step = 60ms});
    EXPECT_EQ(decode(late_in_a_row)[Outcome::timeout], late_in_a_row);
    world->set_conditions({});
    EXPECT_GE(decode(50)[Outcome::drafted], late_in_a_row < 3 ? 50 : 30);
  }
  EXPECT_EQ(census["connections"], 1);
}

TEST_F(LastingTroubles, AWorkerWithoutDeadlinesDraftsForAPromptThatFitsTheBulkDeadlineInItsFirstRound) {
  start(4096, {.per_step = 20ms, .per_row = 100us, .knows_no_deadlines = true});
  // Neither a short prompt, whose time is nearly all fixed, nor a long one makes the client too careful.
  for (const std::uint32_t slot : {0, 1, 2, 3}) {
    admit(slot, slot % 2 == 0 ? 10 : 4000);
    EXPECT_EQ(decode(5)[Outcome::drafted], 5);
  }
}

TEST_F(LastingTroubles, ASlowDrafterWithFourSlotsGetsOverALostConnectionAndALostWorker) {
  options.spec.geometry.max_rows = 512;
  start(128, {.per_row = 1200us, .knows_no_deadlines = true});
  for (const std::uint32_t slot : {0, 1, 2, 3}) admit(slot, 127);
  EXPECT_GE(decode(50)[Outcome::drafted], 40);
  world->cut_connections();
  EXPECT_GE(decode(50)[Outcome::drafted], 48);
  world->reboot_silently();
  EXPECT_GE(decode(50)[Outcome::drafted], 45);
}

TEST_F(LastingTroubles, NoRoundWaitsForTheWindowsThatASlowDrafterLost) {
  options.bulk_deadline = options.deadline;
  options.spec.geometry.max_rows = 512;
  start(128, {.per_row = 1200us});
  for (const std::uint32_t slot : {0, 1, 2, 3}) admit(slot, 127);
  decode(50);
  world->reboot_silently();
  // The four windows take 0.6 s, which is 30 rounds.
  EXPECT_LE(decode(30).longest_wait, options.deadline + 1ms);
  EXPECT_EQ(decode(20)[Outcome::drafted], 20);
}

TEST_F(LastingTroubles, NoRoundOutlastsTheOneDeadlineAndTheOthersKeepDrafting) {
  options.bulk_deadline = options.deadline;
  start(4096, {.per_step = 10ms, .per_row = 500us});
  admit(0, 1);
  decode(10);
  admit(1, 4000);
  const Tally tally = decode(200);
  EXPECT_LE(tally.longest_wait, options.deadline + 1ms);
  EXPECT_GT(tally[Outcome::deferred], 50);
  EXPECT_GT(tally[Outcome::drafted], 20);
  EXPECT_EQ(drafted_by_slot[0], 10 + tally[Outcome::deferred] + tally[Outcome::drafted]);
}

TEST_F(LastingTroubles, AShortPromptDoesNotWaitBehindALongOne) {
  options.spec.geometry.max_rows = 64;
  options.ask_for_spec = {.max_rows = 64};
  start(4096, {});
  admit(0, 4000);
  decode(3);
  admit(1, 20);
  EXPECT_EQ(decode(5)[Outcome::drafted], 5);
  EXPECT_EQ(drafted_by_slot[0], 0);
}

TEST_F(LastingTroubles, ADrafterThatHasTimeForOnlyAFewRowsStillCatchesUp) {
  options.bulk_deadline = options.deadline;
  start(128, {.per_row = 12ms});
  admit(0, 100);
  EXPECT_GT(decode(1000)[Outcome::drafted], 300);
}

class TooSlow : public LastingTroubles, public testing::WithParamInterface<std::tuple<int, std::uint32_t>> {};

TEST_P(TooSlow, AWorkerCostsUnder15MsARoundAndTheStatusNamesTheDeadline) {
  constexpr int kRounds = 5000;
  const auto [step_ms, rows_a_round] = GetParam();
  start(2048, {.per_step = step_ms * 1ms});
  admit(0, 100);
  EXPECT_LT(decode(kRounds, rows_a_round).waited / kRounds, 15ms);
  EXPECT_THAT(std::string(driver->last_failure()), HasSubstr(step_ms < 500 ? "raise deadline" : "raise bulk_deadline"));

  world->set_conditions({});
  EXPECT_GT(decode(2000)[Outcome::drafted], 0);
}

INSTANTIATE_TEST_SUITE_P(MsAStepAndRowsARound, TooSlow,
                         testing::Combine(testing::Values(80, 450, 3000), testing::Values(1, 6)));

TEST_F(LastingTroubles, QuickStoredRoundsDoNotHideADrafterThatIsTooSlow) {
  constexpr int kRounds = 2000;
  start(128, {.per_drafting_step = 80ms});
  admit(0, 10);
  slots->admit(1);
  Tally stored;
  Duration waited{};
  for (int round = 0; round < kRounds; round += 2) {
    waited += decode(1).waited;
    write(1, 1);
    exchange(std::array{Ask{.slot = 1}}, stored);
  }
  EXPECT_LT((waited + stored.waited) / kRounds, 15ms);
}

TEST_F(LastingTroubles, APeerThatAcceptsHelloAndThenDropsIsRedialledLessAndLess) {
  start(8, {.flaps = true});
  admit(0, 1);
  decode(200);
  EXPECT_LE(census["connections"], 10);

  world->set_conditions({});
  EXPECT_GE(decode(200)[Outcome::drafted], 99);
  world->cut_connections();
  EXPECT_GE(decode(10)[Outcome::drafted], 8);
}

TEST_F(LastingTroubles, AWorkerThatRebootsWhileTheBreakerIsOpenCostsOnePause) {
  start(8, {.cannot_draft = true});
  admit(0, 1);
  EXPECT_EQ(decode(10)[Outcome::breaker_open], 7);
  world->set_conditions({});
  world->reboot_silently();
  EXPECT_GE(decode(300)[Outcome::drafted], 40);
}

TEST_F(LastingTroubles, FailuresWithStoredRoundsBetweenThemAreNotInARow) {
  start(8, {.cannot_draft = true});
  admit(0, 1);
  slots->admit(1);
  Tally tally;
  for (int round = 0; round < 10; ++round) {
    EXPECT_EQ(decode(1)[Outcome::worker_error], 1);
    write(1, 1);
    EXPECT_EQ(exchange(std::array{Ask{.slot = 1}}, tally).drafts[0].outcome, Outcome::stored);
  }
}

}  // namespace
}  // namespace dspark::test
