// The client with a worker that is slow, wrong or away.
#include <set>

#include "base/clock.hpp"
#include "client/connector.hpp"
#include "client/rig.hpp"
#include "transport/wire/socket.hpp"

namespace dspark::test {
namespace {

class Recovery : public Rig {
 protected:
  /// One decode round fails in this way, and the next replays the whole window, or just the rows that were in doubt.
  void expect_failure_then_resync(Faults faults, Outcome outcome, bool whole = true) {
    client->admit(0);
    write(0, 12, 20);
    expect_true_drafts(0, {12, 20});
    const std::uint32_t generation = drafter->take_seen().back().generation;
    inject(std::move(faults));
    write(0, 20, 21);
    const Drafts& failed = draft(ask(0));
    EXPECT_EQ(to_string(failed.outcome), to_string(outcome));
    EXPECT_TRUE(failed.ids.empty());
    EXPECT_NE(client->status().last_failure, "");

    await_connection();
    write(0, 21, 22);
    expect_true_drafts(0, {14, 22});
    const SeenEntry resync = drafter->take_seen().back();
    EXPECT_TRUE(resync.resync);
    EXPECT_EQ(resync.new_generation, whole);
    EXPECT_EQ(resync.row_count, whole ? 8 : 2);
    EXPECT_EQ(resync.generation, generation);
    client->release(0);
  }

  void open_the_breaker() {
    inject({.entry = {Times::always}});
    for (int round = 0; round < 3; ++round) EXPECT_EQ(draft(ask(0)).outcome, Outcome::worker_error);
  }
};

TEST_F(Recovery, NothingWaitsForAWorkerThatNeverAnswers) {
  const auto silent = transport::listen_on(transport::HostPort{"127.0.0.1", 0}.resolve().front());
  port = transport::SocketAddress::local_of(silent.value().fd()).port();  // NOLINT(bugprone-unchecked-optional-access)
  const Time began = Clock::now();
  start_client("tcp://");
  client->admit(0);
  write(0, 0, 1);
  EXPECT_EQ(draft(ask(0)).outcome, Outcome::disconnected);
  EXPECT_FALSE(client->wait_ready(20ms).connected);
  EXPECT_EQ(client->worker_stats(), std::nullopt);
  client.reset();
  EXPECT_LT(Clock::now() - began, options.connect_timeout / 2);
}

TEST_F(Recovery, ALateReplyNeverReachesALaterRound) {
  start();
  begin_request(0);
  const Ask one = ask(0);
  std::int64_t end = 20;
  for (const bool submitted : {false, true}) {
    drafter->hold(true);
    client->set_deadlines(20ms, kPatience);
    write(0, end, end + 1);
    const Time began = Clock::now();
    if (submitted) client->submit({&one, 1});
    const Round* round = submitted ? nullptr : &client->draft({&one, 1});
    while (round == nullptr) round = client->poll();
    EXPECT_EQ(round->drafts[0].outcome, Outcome::timeout);
    EXPECT_GE(Clock::now() - began, 20ms);

    drafter->hold(false);
    await_connection();
    client->set_deadlines(kPatience, kPatience);
    write(0, end + 1, end + 2);
    end += 2;
    expect_true_drafts(0, {end - 8, end});
  }
  EXPECT_EQ(counter("new_sessions"), 1);
  EXPECT_EQ(counter("rehellos"), 0);
}

TEST_F(Recovery, ADeadlineEndsASendThatCannotGoOn) {
  options.spec = {};
  start();
  std::vector<Ask> asks;
  for (std::uint32_t slot = 0; slot < 4; ++slot) {
    client->admit(slot);
    asks.push_back(ask(slot));
  }
  // Another client's step keeps the worker from reading.
  const std::unique_ptr<Client> starved = std::move(client);
  options.take_over = true;
  start_client();
  await_connection();
  client->admit(0);
  write(0, 0, 1);
  drafter->hold(true);
  client->submit(std::span(asks).first(1));
  ASSERT_TRUE(drafter->await_steps(1));

  for (const Ask& one : asks) starved->append(one.slot, 0, 128);
  starved->set_deadlines(20ms, 20ms);
  EXPECT_EQ(starved->draft(asks).drafts[3].outcome, Outcome::timeout);
}

TEST_F(Recovery, PrefillAndResyncHaveTheLongerDeadline) {
  options.deadline = 1us;
  options.bulk_deadline = kPatience;
  start();
  inject({.delay = 20ms});
  client->admit(0);
  write(0, 0, 8);
  EXPECT_EQ(draft({.slot = 0}).outcome, Outcome::stored);
  write(0, 12, 20);
  expect_true_drafts(0, {12, 20});

  drafter->hold(true);
  EXPECT_EQ(draft(ask(0)).outcome, Outcome::timeout);
  EXPECT_THAT(std::string(client->status().last_failure), HasSubstr("raise deadline"));
  drafter->hold(false);
  await_connection();
  write(0, 20, 27);
  expect_true_drafts(0, {19, 27});
}

TEST_F(Recovery, ARefusedStepIsFollowedByAResync) {
  start();
  for (const FrameStatus status : {FrameStatus::malformed, FrameStatus::capacity}) {
    expect_failure_then_resync({.step = {Times::once, status}}, Outcome::worker_error);
  }
  EXPECT_EQ(counter("rehellos"), 0);
  for (const FrameStatus status : {FrameStatus::no_session, FrameStatus::stale_seq, FrameStatus::internal}) {
    expect_failure_then_resync({.step = {Times::once, status}}, Outcome::worker_error);
  }
  EXPECT_EQ(counter("rehellos"), 3);
}

TEST_F(Recovery, AFailedEntryIsFollowedByAResyncAndAStaleGenerationByANewSession) {
  start();
  for (const EntryStatus status : {EntryStatus::bad_entry, EntryStatus::internal, EntryStatus::stale_generation}) {
    EXPECT_EQ(counter("new_sessions"), 1);
    expect_failure_then_resync({.entry = {Times::once, status}}, Outcome::worker_error);
  }
  EXPECT_EQ(counter("new_sessions"), 2);
}

TEST_F(Recovery, ADroppedConnectionOrABadReplyIsFollowedByAResync) {
  using Reply = std::vector<std::byte>;
  constexpr std::size_t kSeqAt = 8, kStepIdAt = 32, kGenerationAt = 68, kIdAt = 72, kConfidenceAt = 92;
  start();
  expect_failure_then_resync({.drop = Times::once}, Outcome::disconnected, false);
  for (const std::size_t at : {kSeqAt, kStepIdAt, kGenerationAt, kIdAt, kConfidenceAt}) {
    expect_failure_then_resync({.edit_reply = [at](Reply& reply) { store(reply, at, -1); }}, Outcome::bad_reply);
  }
  expect_failure_then_resync({.edit_reply = [](Reply& reply) { reply.pop_back(); }}, Outcome::bad_reply);
}

TEST_F(Recovery, OneFailedEntryLeavesTheOthersAlone) {
  start();
  for (const std::uint32_t slot : {0, 1}) begin_request(slot);
  inject({.entry = {Times::always, EntryStatus::internal, 0}});
  for (int i = 0; i < 5; ++i) {
    const Round& round = client->draft(std::array{ask(0), ask(1)});
    EXPECT_EQ(round.drafts[0].outcome, Outcome::worker_error);
    expect_true(round.drafts[1], 1, {12, 20});
  }
  EXPECT_EQ(wire().back(), "1: 20+0");
}

TEST_F(Recovery, APartialWindowIsUsedAndResyncedOnlyIfTheClientHoldsMore) {
  start();
  client->admit(1);
  write(1, 100, 102);
  expect_true_drafts(1, {100, 102});
  write(1, 102, 103);
  expect_true_drafts(1, {100, 103});
  EXPECT_THAT(wire(), ElementsAre("1: 100+2 new", "1: 102+1"));

  begin_request(0);
  inject({.entry = {Times::once, EntryStatus::partial_window}});
  const Drafts& partial = draft(ask(0));
  EXPECT_EQ(partial.outcome, Outcome::drafted);
  EXPECT_EQ(partial.window_rows, 4);
  expect_true_drafts(0, {12, 20});
  EXPECT_EQ(wire().back(), "0: 12+8 new resync");
}

TEST_F(Recovery, TheBreakerSitsOutSomeRoundsAndTwiceAsManyAfterEachProbeThatFails) {
  start();
  begin_request(0);
  open_the_breaker();
  const auto sit_out = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) ASSERT_EQ(draft(ask(0)).outcome, Outcome::breaker_open);
  };
  for (const int rounds : {8, 16, 32, 64, 128, 256}) {
    sit_out(rounds);
    EXPECT_EQ(draft(ask(0)).outcome, Outcome::worker_error);
  }
  inject({});
  sit_out(256);
  EXPECT_EQ(wire().size(), 9);
  expect_true_drafts(0, {12, 20});
  expect_true_drafts(0, {12, 20});
}

TEST_F(Recovery, ARestartedWorkerIsProbedAtOnceAndGetsEveryWindow) {
  start();
  for (const std::uint32_t slot : {0, 1}) begin_request(slot);
  open_the_breaker();
  server.reset();
  for (const Time end = Clock::now() + kPatience; client->status().connected;) ASSERT_LT(Clock::now(), end);
  start_worker();
  await_connection();
  expect_true_drafts(0, {12, 20});
  expect_true_drafts(1, {12, 20});
}

TEST_F(Recovery, AHelloThatFailsInPassingIsTriedAgain) {
  start_worker();
  for (const FrameStatus status : {FrameStatus::internal, FrameStatus::stale_seq}) {
    inject({.hello = {Times::once, status}});
    start_client();
    await_connection();
  }
}

TEST_F(Recovery, AMismatchDisablesTheClientAndSaysWhy) {
  start_worker();
  const auto expect_disabled = [&](const char* cause) {
    const ClientStatus status = client->wait_ready(kPatience);
    EXPECT_TRUE(status.disabled && !status.connected);
    EXPECT_THAT(status.detail, HasSubstr(cause));
    client->admit(1);
    write(1, 0, 1);
    EXPECT_EQ(draft(ask(1)).outcome, Outcome::disabled);
  };
  start_client();
  await_connection();
  begin_request(0);
  inject({.step = {Times::once, FrameStatus::unsupported_op}});
  EXPECT_EQ(draft(ask(0)).outcome, Outcome::disabled);
  expect_disabled("unsupported_op");

  start_client("o1tcp://", "?max_req=300");
  expect_disabled("max_req is too small");
  options.spec.identity[0] = 1;
  options.spec.geometry.noise_token = 9;
  options.spec.geometry.taps = {1, 2, 3};
  start_client();
  expect_disabled(
      "identity_mismatch: taps is 1,2,3 here and 37,38,39 on the worker; noise_token is 9 here and 0 on the worker; "
      "identity is 01");
}

TEST(Backoff, DoublesFrom50MsTo2SWithJitterAndStartsAgainAfterASession) {
  struct Refusing : client::Network {
    std::vector<std::string> find_workers() override { return {"nowhere"}; }
    transport::Dialed dial(const std::string& /*endpoint*/, MessageLimits /*limits*/, Duration /*timeout*/) override {
      throw std::runtime_error("refused");
    }
  } network;
  client::Connector connector({}, network, 1);
  for (int outage = 0; outage < 2; ++outage) {
    connector.replace({}, {});
    EXPECT_EQ(connector.next_attempt_at(), Time{});
    std::set<Duration> pauses;
    for (const int longest_ms : {50, 100, 200, 400, 800, 1600, 2000, 2000, 2000}) {
      connector.attempt({});
      const Duration pause = connector.next_attempt_at() - Time{};
      EXPECT_LE(pause, longest_ms * 1000us);
      EXPECT_GE(pause, longest_ms * 750us);
      EXPECT_TRUE(pauses.insert(pause).second);
    }
  }
}

}  // namespace
}  // namespace dspark::test
