// A server with a drafter and a transport of the test's own, built from the public headers alone.
#include <gtest/gtest.h>

#include <condition_variable>
#include <cstring>
#include <dspark/error.hpp>
#include <dspark/log.hpp>
#include <dspark/server.hpp>
#include <future>
#include <limits>
#include <mutex>
#include <utility>

namespace dspark {
namespace {

/// Every field that these tests write or read is one or two of these.
using Words = std::vector<std::uint32_t>;

constexpr std::uint32_t kHello = 1, kStep = 2, kHeaderWords = 8, kStatusWord = 6, kNumSpec = 2;

class MemoryTransport : public Transport {
 public:
  /// Empty if the server closed the connection.
  Words call(const Words& request) {
    std::unique_lock lock(mutex_);
    request_bytes_ = request.size() * sizeof request[0];
    std::memcpy(inbox_.data(), request.data(), request_bytes_);
    changed_.notify_all();
    changed_.wait(lock, [this] { return answer_.has_value(); });
    return *std::exchange(answer_, std::nullopt);
  }
  [[nodiscard]] const std::byte* inbox() const { return inbox_.data(); }

  [[nodiscard]] std::size_t arena_bytes(MessageLimits limits) const override { return limits.request_bytes; }
  void open(MessageLimits limits, const Arena& arena) override {
    inbox_ = arena.bytes;
    outbox_.resize(limits.reply_bytes / sizeof outbox_[0]);
  }
  std::optional<Request> receive() override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return woken_ || request_bytes_ > 0; });
    if (std::exchange(woken_, false)) return {};
    return Request{1, Scheme::custom, inbox_.first(std::exchange(request_bytes_, 0)),
                   std::as_writable_bytes(std::span(outbox_))};
  }
  std::optional<Request> poll() override { return {}; }
  void send(ConnectionId /*connection*/, std::size_t bytes) override {
    const std::lock_guard lock(mutex_);
    answer_.emplace(outbox_.data(), outbox_.data() + bytes / sizeof outbox_[0]);
    changed_.notify_all();
  }
  void close(ConnectionId connection) override { send(connection, 0); }
  [[nodiscard]] bool is_open(ConnectionId /*connection*/) const override { return true; }
  void set_holds_session(ConnectionId /*connection*/, bool /*holds*/) override {}
  void shut_down() override {}
  void wake() override {
    const std::lock_guard lock(mutex_);
    woken_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::span<std::byte> inbox_;
  Words outbox_;
  std::size_t request_bytes_ = 0;
  std::optional<Words> answer_;
  bool woken_ = false;
};

/// Drafts the tokens that follow the anchor.
class CountingDrafter final : public Drafter {
 public:
  [[nodiscard]] Spec spec() const override { return {.geometry = {2, {9}, 4, kNumSpec, 100, 99, 2, 8}}; }
  void reset(std::uint32_t slot) override { resets.push_back(slot); }
  void step(const Batch& batch) override {
    rows = batch.rows;
    for (std::size_t at = 0; at < batch.results.ids.size(); ++at) {
      batch.results.ids[at] = batch.entries[at / kNumSpec].anchor_token + 1 + static_cast<std::int32_t>(at % kNumSpec);
    }
    if (spoil) std::exchange(spoil, nullptr)(batch.results);
  }
  [[nodiscard]] std::string stats() override { return R"({"mine": 5, "steps": -1})"; }

  std::function<void(const Results&)> spoil;
  std::vector<std::uint32_t> resets;
  std::span<const std::byte> rows;
};

class PublicApi : public testing::Test {
 protected:
  struct Answer {
    EntryStatus status;
    std::uint32_t window_rows;
    Words ids;
    bool operator==(const Answer&) const = default;
  };

  PublicApi() {
    Words hello = {1, 1, kNumSpec, 4, 2, 1, 9, 0, 0, 0, 1, 4, 99, 100, 1000, 2, 8, 1};
    hello.resize(48);
    EXPECT_EQ(call(kHello, hello).at(kStatusWord), 0U);
  }

  Words call(std::uint32_t op, const Words& body) {
    Words message = {0x31505344, 1 | op << 16, ++seq, 0, 7, static_cast<std::uint32_t>(4 * body.size()), 0, 0};
    std::copy(body.begin(), body.end(), std::back_inserter(message));
    return transport.call(message);
  }

  /// One new row in each of the two slots, whose anchor tokens are 10 and 20.
  Words step() {
    Words body = {seq, 0, 2, 2, 4, 128, 0, 0};
    for (const std::uint32_t slot : {0U, 1U}) {
      for (const auto word : {slot | 2U << 8, 1U, next_pos, 0U, 1U, 10 * (slot + 1), next_pos + 1, 0U})
        body.push_back(word);
    }
    ++next_pos;
    body.resize(34);
    return call(kStep, body);
  }

  static Answer answer(const Words& reply, std::size_t entry) {
    const std::uint32_t word = reply.at(2 * kHeaderWords + 2 * entry);
    const std::size_t ids = 2 * kHeaderWords + 4 + kNumSpec * entry;
    return {static_cast<EntryStatus>(word & 0xFFFF), word >> 16, {reply.at(ids), reply.at(ids + 1)}};
  }

  CountingDrafter drafter;
  MemoryTransport transport;
  Server server{{}, drafter, transport};
  std::uint32_t seq = 0;
  std::uint32_t next_pos = 0;
};

TEST_F(PublicApi, DraftsFromTheRowsWhereTheTransportPutThem) {
  const Words reply = step();
  EXPECT_EQ(answer(reply, 0), (Answer{EntryStatus::ok, 1, {11, 12}}));
  EXPECT_EQ(answer(reply, 1), (Answer{EntryStatus::ok, 1, {21, 22}}));
  EXPECT_EQ(drafter.rows.data(), transport.inbox() + 32 + 128);
  EXPECT_EQ(drafter.rows.size(), 8U);
}

TEST_F(PublicApi, ABadValueFailsItsEntryAloneAndEmptiesItsWindow) {
  const std::vector<std::function<void(const Results&)>> spoilers = {
      [](const Results& out) { out.ids[1] = -1; }, [](const Results& out) { out.ids[0] = 100; },
      [](const Results& out) { out.confidences[0] = std::numeric_limits<float>::quiet_NaN(); },
      [](const Results& out) { out.confidences[1] = 1.5F; }, [](const Results& out) { out.failed[0] = 1; }};
  step();
  for (const auto& spoil : spoilers) {
    drafter.spoil = spoil;
    drafter.resets.clear();
    const Words reply = step();
    EXPECT_EQ(answer(reply, 0), (Answer{EntryStatus::internal, 0, {0, 0}}));
    EXPECT_EQ(answer(reply, 1), (Answer{EntryStatus::ok, std::min(next_pos, 4U), {21, 22}}));
    EXPECT_EQ(drafter.resets, Words{0});
    EXPECT_EQ(answer(step(), 0), (Answer{EntryStatus::partial_window, 1, {11, 12}}));
  }
}

TEST_F(PublicApi, AnExceptionFailsEveryEntryButNotTheFrame) {
  drafter.spoil = [](const Results&) { throw std::runtime_error("planted"); };
  const Words reply = step();
  EXPECT_EQ(reply.at(kStatusWord), 0U);
  for (const std::size_t entry : {0U, 1U}) EXPECT_EQ(answer(reply, entry), (Answer{EntryStatus::internal, 0, {0, 0}}));
}

TEST_F(PublicApi, TheDraftersFiguresJoinTheWorkersWithoutReplacingThem) {
  step();
  const std::string stats = server.stats();
  EXPECT_NE(stats.find(R"("mine":5)"), std::string::npos) << stats;
  EXPECT_NE(stats.find(R"("steps":1)"), std::string::npos) << stats;
}

TEST_F(PublicApi, TheReplyHookFiresOnceAndTheEntryLogAlways) {
  std::vector<SeenEntry> seen;
  server.inject({.edit_reply = [](std::vector<std::byte>& reply) { reply.resize(4); },
                 .on_entry = [&](const SeenEntry& entry) { seen.push_back(entry); }});
  EXPECT_EQ(step(), Words{0x31505344});
  EXPECT_EQ(answer(step(), 1), (Answer{EntryStatus::ok, 2, {21, 22}}));
  ASSERT_EQ(seen.size(), 4U);
  EXPECT_EQ(std::tuple(seen[3].slot, seen[3].first_pos, seen[3].anchor_token, seen[3].need_draft),
            std::tuple(1U, 1, 20, true));
}

TEST_F(PublicApi, HooksThatThrowLeaveTheReplyAsItWas) {
  server.inject({.edit_reply =
                     [](std::vector<std::byte>& reply) {
                       reply.clear();
                       throw std::runtime_error("planted");
                     },
                 .on_entry = [](const SeenEntry&) { throw 7; }});
  EXPECT_EQ(answer(step(), 1), (Answer{EntryStatus::ok, 1, {21, 22}}));
}

TEST(PublicApiTransport, OneThatThrowsIsReportedAndAbortsNothing) {
  struct Broken final : MemoryTransport {
    std::optional<Request> receive() override { throw std::runtime_error("planted"); }
    void wake() override { throw std::runtime_error("planted"); }
    void shut_down() override { throw std::runtime_error("planted"); }
  } transport;
  CountingDrafter drafter;
  std::promise<std::string> reason;
  const Server server({.on_drafter_dead =
                           [&](const std::string& given) {
                             reason.set_value(given);
                             throw std::runtime_error("planted");
                           }},
                      drafter, transport);
  EXPECT_NE(reason.get_future().get().find("the transport threw"), std::string::npos);
  EXPECT_NE(server.stats().find("mine"), std::string::npos);
}

TEST(PublicApiLog, AnUnknownLevelIsRefused) {
  EXPECT_NO_THROW(set_log_level("info"));
  EXPECT_THROW(set_log_level("loud"), ConfigError);
}

TEST(PublicApiOptions, ABadOptionThrowsAndStartsNothing) {
  CountingDrafter drafter;
  MemoryTransport transport;
  EXPECT_THROW(Server({.name = std::string(41, 'n')}, drafter, transport), ConfigError);
  EXPECT_EQ(transport.inbox(), nullptr);
}

}  // namespace
}  // namespace dspark
