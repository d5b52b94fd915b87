// The client with a worker that behaves.
#include <sched.h>

#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "base/log.hpp"
#include "client/rig.hpp"
#include "support/allocations.hpp"

namespace dspark::test {
namespace {

using Rounds = Rig;

template <typename Error, typename Call>
std::string complaint(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

TEST_F(Rounds, ThatTheHostMadeSlowAreLoggedWithItsTime) {
  start();
  begin_request(0);
  testing::internal::CaptureStderr();
  const Ask one = ask(0);
  client->submit({&one, 1}, 2 * kPatience);
  expect_true(client->wait().drafts.front(), 0, {12, 20});
  client.reset();
  log::flush();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::ContainsRegex("was slow, .*: host 1[2-7][0-9]{4}[. ]"));
}

TEST_F(Rounds, SendOnlyNewRowsAndRaiseTheGenerationOnlyForANewRequest) {
  start();
  client->admit(1);
  write(1, 0, 8);
  EXPECT_EQ(draft({.slot = 1}).outcome, Outcome::stored);
  write(1, 8000, 8008);
  expect_true_drafts(1, {8000, 8008});
  write(1, 8008, 8011);
  expect_true_drafts(1, {8003, 8011});
  write(1, 8009, 8010);
  expect_true_drafts(1, {8003, 8010});
  EXPECT_THAT(wire(), ElementsAre("1: 0+8 new store", "1: 8000+8 new", "1: 8008+3", "1: 8009+1"));

  draft(ask(1));
  client->release(1);
  client->admit(1);
  write(1, 8010, 8012);
  expect_true_drafts(1, {8010, 8012});
  const std::vector<SeenEntry> seen = drafter->take_seen();
  EXPECT_EQ(seen.at(1).generation, seen.at(0).generation + 1);
}

TEST_F(Rounds, RowsStayWholeAcrossTheEndOfTheRing) {
  start();
  begin_request(0);
  for (std::int64_t end = 25; end < 400; end += 5) {
    write(0, end - 5, end);
    expect_true_drafts(0, {end - 8, end});
  }
}

TEST_F(Rounds, AWrongCallNamesTheFixAndChangesNothing) {
  start();
  begin_request(0);
  client->admit(1);
  const auto refused = [](auto call) { return complaint<UsageError>(call); };
  const auto refused_round = [&](std::vector<Ask> asks) { return refused([&] { client->draft(asks); }); };
  EXPECT_THAT(refused([&] { client->admit(0); }), HasSubstr("release its request first"));
  EXPECT_THAT(refused([&] { client->admit(4); }), HasSubstr("max_slots is 4"));
  EXPECT_THAT(refused([&] { client->release(2); }), HasSubstr("slot 2 is free"));
  EXPECT_THAT(refused([&] { client->append(2, 0, 1); }), HasSubstr("slot 2 is free"));
  EXPECT_THAT(refused([&] { client->resume(2, 5); }), HasSubstr("slot 2 is free"));
  EXPECT_THAT(refused([&] { client->append(0, 21, 1); }), HasSubstr("leave a gap"));
  EXPECT_THAT(refused([&] { client->append(0, 20, 9); }), HasSubstr("give at most 8"));
  EXPECT_THAT(refused([&] { client->append(1, -1, 1); }), HasSubstr("max_model_len"));
  EXPECT_THAT(refused([&] { client->append(1, INT64_MAX, 1); }), HasSubstr("max_model_len"));
  EXPECT_THAT(refused([&] { client->resume(0, -1); }), HasSubstr("max_model_len"));
  EXPECT_THAT(refused([&] { client->poll(); }), HasSubstr("submit one first"));
  EXPECT_THAT(refused([&] { client->wait(); }), HasSubstr("submit one first"));
  EXPECT_THAT(refused_round({}), HasSubstr("at least one ask"));
  EXPECT_THAT(refused_round({ask(0), ask(0)}), HasSubstr("twice"));
  EXPECT_THAT(refused_round({ask(0), ask(1)}), HasSubstr("slot 1 has no rows"));
  EXPECT_THAT(refused_round({{.slot = 0}}), HasSubstr("needs an anchor token"));
  EXPECT_THAT(refused_round({{.slot = 0, .anchor_token = 500}}), HasSubstr("outside the vocabulary"));
  EXPECT_THAT(refused_round({{.slot = 0, .anchor_token = 1, .wanted = 6}}), HasSubstr("num_spec is 5"));
  EXPECT_THAT(refused_round({{.slot = 0, .anchor_token = 1, .sample = true}}), HasSubstr("session is greedy"));

  write(0, 20, 21);
  expect_true_drafts(0, {13, 21});
  EXPECT_THAT(wire(), ElementsAre("0: 20+1"));
}

TEST_F(Rounds, BadOptionsAreRefusedBeforeAnyHello) {
  start();
  const auto refused = [&](auto change) {
    ClientOptions bad = options;
    change(bad);
    return complaint<ConfigError>([&] { const Client other(bad); });
  };
  EXPECT_THAT(refused([](auto& bad) { bad.deadline = 0ms; }), HasSubstr("deadline is 0"));
  EXPECT_THAT(refused([](auto& bad) { bad.bulk_deadline = bad.bulk_deadline.max(); }), HasSubstr("24 hours"));
  EXPECT_THAT(refused([](auto& bad) { bad.connect_timeout = 0ms; }), HasSubstr("connect_timeout"));
  EXPECT_THAT(refused([](auto& bad) { bad.spin = -1ms; }), HasSubstr("spin"));
  EXPECT_THAT(refused([](auto& bad) { bad.spec.max_model_len = 0; }), HasSubstr("max_model_len"));
  EXPECT_THAT(refused([](auto& bad) { bad.spec.geometry.max_rows = 0; }), HasSubstr("max_rows is 0"));
  EXPECT_THAT(refused([](auto& bad) { bad.endpoint = "http://127.0.0.1:1"; }), HasSubstr("no scheme"));
  EXPECT_THAT(refused([](auto& bad) { bad.endpoint += "?speed=9"; }), HasSubstr("no endpoint option"));
  EXPECT_THAT(complaint<ConfigError>([&] { client->set_deadlines(0ms, 1ms); }), HasSubstr("deadline is 0"));
  EXPECT_EQ(counter("new_sessions"), 1);
}

TEST_F(Rounds, ARequestThatComesBackIsAnchoredOrToldWhereToPrefill) {
  start();
  begin_request(0);
  EXPECT_TRUE(client->resume(0, 15).anchored);
  expect_true_drafts(0, {12, 15});

  const Resumption ahead = client->resume(0, 21);
  EXPECT_FALSE(ahead.anchored);
  EXPECT_EQ(ahead.prefill_from, 15);
  write(0, 15, 21);
  expect_true_drafts(0, {13, 21});

  const Resumption behind = client->resume(0, 10);
  EXPECT_FALSE(behind.anchored);
  EXPECT_EQ(behind.prefill_from, 2);
  write(0, 2, 10);
  expect_true_drafts(0, {2, 10});
  EXPECT_THAT(wire(), ElementsAre("0: 15+0", "0: 15+6", "0: 2+8 new"));
}

TEST_F(Rounds, GiveAsManyDraftsAsWantedWithMargins) {
  options.want_margins = true;
  start();
  begin_request(0);
  const Drafts& drafts = draft({.slot = 0, .anchor_token = 7, .wanted = 2});
  expect_true(drafts, 0, {12, 20});
  ASSERT_EQ(drafts.margins.size(), 2);
  EXPECT_TRUE(std::ranges::equal(drafts.margins, drafts.confidences));
}

TEST_F(Rounds, ASampledAskGetsItsDistribution) {
  options.mode = Mode::sampled;
  start();
  begin_request(0);
  EXPECT_TRUE(draft(ask(0)).q.empty());
  const Drafts& drafts = draft({.slot = 0, .anchor_token = 7, .wanted = 3, .sample = true, .seed = 1});
  ASSERT_EQ(drafts.ids.size(), 3);
  EXPECT_EQ(drafts.support.size(), 3 * kSupportSize);
  EXPECT_EQ(std::accumulate(drafts.q.begin(), drafts.q.end(), 0.0), 3);
}

TEST_F(Rounds, RowsInFlightCannotBeChangedButTheirRequestCanBeCancelled) {
  start();
  for (const std::uint32_t slot : {0, 1, 2}) begin_request(slot);
  drafter->hold(true);
  const std::array asks = {ask(0), ask(1)};
  client->submit(asks);
  EXPECT_EQ(client->poll(), nullptr);
  EXPECT_THAT(complaint<UsageError>([&] { write(0, 20, 21); }), HasSubstr("in flight"));
  EXPECT_THAT(complaint<UsageError>([&] { client->resume(0, 15); }), HasSubstr("in flight"));
  EXPECT_THAT(complaint<UsageError>([&] { client->submit(asks); }), HasSubstr("in flight"));
  write(2, 20, 21);
  client->release(0);
  client->admit(0);
  EXPECT_THAT(complaint<UsageError>([&] { write(0, 0, 1); }), HasSubstr("in flight"));

  drafter->hold(false);
  const Round& round = client->wait();
  EXPECT_EQ(round.drafts[0].outcome, Outcome::released);
  expect_true(round.drafts[1], 1, {12, 20});
}

TEST_F(Rounds, FourWholeWindowsReachTheWorkerWhileTheCallerIsElsewhere) {
  options.spec = {};
  start();
  std::vector<Ask> asks;
  for (std::uint32_t slot = 0; slot < 4; ++slot) {
    client->admit(slot);
    write(slot, 0, 128);
    asks.push_back(ask(slot));
  }
  client->submit(asks);
  ASSERT_TRUE(drafter->await_steps(1));
  const Round* round = nullptr;
  while ((round = client->poll()) == nullptr) std::this_thread::sleep_for(1ms);
  for (std::uint32_t slot = 0; slot < 4; ++slot) expect_true(round->drafts[slot], slot, {0, 128});
}

/// The word that follows `key` in the status of the client's own thread.
std::string of_the_client_thread(std::string_view key) {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    bool is_it = false;
    for (std::string word; status >> word;) {
      is_it |= word == "dspark-client";
      if (is_it && word == key && status >> word) return word;
    }
  }
  throw std::runtime_error("the client has no thread");
}

int naps_of_the_client_thread() { return std::stoi(of_the_client_thread("voluntary_ctxt_switches:")); }

TEST_F(Rounds, TheSendOfASubmittedRoundLeavesTheCallerItsCore) {
  start();
  begin_request(0);
  cpu_set_t all{};
  ASSERT_EQ(::sched_getaffinity(0, sizeof all, &all), 0);
  const int cpu = ::sched_getcpu();
  std::jthread([&] {
    cpu_set_t pinned{};
    CPU_SET(cpu, &pinned);
    ASSERT_EQ(::sched_setaffinity(0, sizeof pinned, &pinned), 0);
    client->submit(std::array{ask(0)});
  }).join();
  expect_true(client->wait().drafts[0], 0, {12, 20});

  cpu_set_t its{};
  ASSERT_EQ(::sched_getaffinity(std::stoi(of_the_client_thread("Pid:")), sizeof its, &its), 0);
  if (CPU_COUNT(&all) > 1) CPU_CLR(cpu, &all);
  EXPECT_TRUE(CPU_EQUAL(&its, &all));
}

TEST_F(Rounds, DraftHandsNothingToAnotherThread) {
  start();
  begin_request(0);
  const int before = naps_of_the_client_thread();
  for (int round = 0; round < 100; ++round) expect_true_drafts(0, {12, 20});
  EXPECT_LT(naps_of_the_client_thread() - before, 10);
}

TEST_F(Rounds, AllocateNothing) {
  options.mode = Mode::sampled;
  start();
  const std::array asks = {ask(0), Ask{.slot = 1, .anchor_token = 7, .sample = true}};
  const std::uint64_t before = allocations_on_this_thread();
  int drafted = 0;
  for (int request = 0; request < 5; ++request) {
    for (const Ask& one : asks) client->admit(one.slot);
    for (std::int64_t position = 0; position < 20; ++position) {
      for (const Ask& one : asks) write(one.slot, position, position + 2);
      if (position % 2 == 0) client->submit(asks);
      const Round& round = position % 2 == 0 ? client->wait() : client->draft(asks);
      drafted += round.drafts[1].outcome == Outcome::drafted ? 1 : 0;
    }
    for (const Ask& one : asks) client->release(one.slot);
  }
  EXPECT_EQ(allocations_on_this_thread() - before, 0);
  EXPECT_EQ(drafted, 100);
}

TEST_F(Rounds, WindowsThatExceedTheRowLimitTakeTurns) {
  options.spec.geometry.max_rows = 12;
  options.ask_for_spec = {.max_rows = 12};
  start();
  const std::array asks = {ask(0), ask(1), ask(2)};
  for (const Ask& one : asks) {
    client->admit(one.slot);
    write(one.slot, 0, 8);
  }
  std::vector<std::int64_t> served;
  for (std::int64_t end = 9; end <= 11; ++end) {
    for (const Ask& one : asks) write(one.slot, end - 1, end);
    const Round& round = client->draft(asks);
    for (const Ask& one : asks) {
      if (round.drafts[one.slot].outcome != Outcome::deferred) {
        expect_true(round.drafts[one.slot], one.slot, {end - 8, end});
      }
    }
    served.push_back(3 - std::ranges::count(round.drafts, Outcome::deferred, &Drafts::outcome));
  }
  EXPECT_THAT(served, ElementsAre(1, 2, 3));
  EXPECT_EQ(counter("capacity_steps"), 0);
}

TEST_F(Rounds, AWindowAboveTheClientsOwnRowLimitGoesInPieces) {
  start_worker();
  options.spec.geometry.max_rows = 3;
  start_client();
  await_connection();
  client->admit(0);
  write(0, 12, 20);
  for (int round = 0; round < 2; ++round) EXPECT_EQ(draft(ask(0)).outcome, Outcome::deferred);
  expect_true_drafts(0, {12, 20});
  EXPECT_THAT(wire(), ElementsAre("0: 12+3 new store", "0: 15+3 store", "0: 18+2"));
}

TEST_F(Rounds, AllOf256SlotsDraftInOneRound) {
  options.spec.geometry.max_slots = 256;
  options.spec.geometry.max_rows = 2048;
  options.mode = Mode::sampled;
  start();
  std::vector<Ask> asks;
  for (std::uint32_t slot = 0; slot < 256; ++slot) {
    client->admit(slot);
    write(slot, 0, 8);
    asks.push_back(ask(slot));
  }
  const Round& round = client->draft(asks);
  for (std::uint32_t slot = 0; slot < 256; ++slot) expect_true(round.drafts[slot], slot, {0, 8});
}

TEST_F(Rounds, AClientCanAskForTheSpecAndLowerItsLimits) {
  start_worker();
  const Geometry workers = std::exchange(options.spec, {}).geometry;
  options.ask_for_spec = {.hidden = 8, .max_slots = 2};
  start_client();
  await_connection();
  ASSERT_NE(client->spec(), nullptr);
  options.spec = *client->spec();
  EXPECT_EQ(options.spec.geometry.window, workers.window);
  EXPECT_EQ(options.spec.geometry.max_slots, 2);
  begin_request(1);
}

TEST_F(Rounds, EachEndpointWithoutRdmaDrafts) {
  start_worker();
  for (const auto& [scheme, query] :
       {std::pair{"tcp://", ""}, {"shm://", ""}, {"o1tcp://", "?bind=127.0.0.1&max_req=9000&max_resp=4096"}}) {
    start_client(scheme, query);
    await_connection();
    EXPECT_EQ(client->status().detail, scheme + address());
    begin_request(0);
    EXPECT_THAT(client->worker_stats().value_or(""), HasSubstr("\"worker\":\"dsparkd\""));
  }
}

TEST_F(Rounds, OverSharedMemoryACallerThatOnlyPollsLearnsThatTheWorkerHasGone) {
  start_worker();
  start_client("shm://");
  await_connection();
  begin_request(0);
  inject({.drop = Times::once});
  write(0, 20, 21);
  const Ask one = ask(0);
  client->submit({&one, 1});
  const Round* round = nullptr;
  while (round == nullptr) round = client->poll();
  EXPECT_EQ(round->drafts.front().outcome, Outcome::disconnected);
}

TEST_F(Rounds, OverSharedMemoryASubmittedRoundMayBeLargerThanTheRing) {
  options.spec.geometry.hidden = 100'000;
  start_worker();
  start_client("shm://");
  await_connection();
  client->admit(0);
  for (std::int64_t end = 8; end < 80; end += 8) {
    write(0, end - 8, end);
    const Ask one = ask(0);
    client->submit({&one, 1});
    const Round* round = end % 16 == 0 ? &client->wait() : nullptr;
    while (round == nullptr) round = client->poll();
    expect_true(round->drafts.front(), 0, {end - 8, end});
  }
}

TEST_F(Rounds, ABareEndpointSaysWhatItGotAndWhy) {
  options.connect_timeout = 10s;
  start_worker();
  start_client("", "?bind=127.0.0.1");
  await_connection();
  EXPECT_THAT(client->status().detail, testing::MatchesRegex("o1tcp://[0-9.:]+ .rdma://.*: .*; o1rdma://.*: .*"));
  begin_request(0);
}

}  // namespace
}  // namespace dspark::test
