// A client and a worker with the hash drafter, joined by a real socket.
#pragma once

#include <gmock/gmock.h>

#include <condition_variable>
#include <mutex>
#include <nlohmann/json.hpp>

#include "drafter/hash_rule.hpp"
#include "dspark/client.hpp"
#include "dspark/error.hpp"
#include "dspark/server.hpp"

namespace dspark::test {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

/// Reached only when a test is about to fail.
inline constexpr auto kPatience = 60s;

/// The hash drafter, which records what it is given and can be made to stand still.
class WatchedDrafter final : public Drafter {
 public:
  explicit WatchedDrafter(const Spec& spec) : inner_(make_hash_drafter(spec)) {}

  [[nodiscard]] Spec spec() const override { return inner_->spec(); }
  void begin_session(std::uint32_t max_model_len, Mode mode) override { inner_->begin_session(max_model_len, mode); }
  void step(const Batch& batch) override {
    std::unique_lock lock(mutex_);
    ++steps_;
    changed_.notify_all();
    changed_.wait_for(lock, kPatience, [this] { return !held_; });
    inner_->step(batch);
  }

  void hold(bool held) {
    const std::lock_guard lock(mutex_);
    held_ = held;
    changed_.notify_all();
  }
  [[nodiscard]] bool await_steps(int count) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kPatience, [&] { return steps_ >= count; });
  }

  void record(const SeenEntry& entry) {
    const std::lock_guard lock(mutex_);
    seen_.push_back(entry);
  }
  /// The entries on the wire since the last call.
  std::vector<SeenEntry> take_seen() {
    const std::lock_guard lock(mutex_);
    return std::exchange(seen_, {});
  }

 private:
  std::unique_ptr<Drafter> inner_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int steps_ = 0;
  bool held_ = false;
  std::vector<SeenEntry> seen_;
};

class Rig : public testing::Test {
 protected:
  void TearDown() override {
    if (drafter) drafter->hold(false);
  }

  void start_worker() {
    server.reset();
    drafter = std::make_unique<WatchedDrafter>(options.spec);
    const NetworkOptions network{.listen = {address()}, .rdma = RdmaUse::off, .max_connections = 2, .spin = 0ms};
    server = std::make_unique<Server>(ServerOptions{.network = network}, *drafter);
    port = server->port();
    inject({});
  }

  void inject(Faults faults) {
    faults.on_entry = [watched = drafter.get()](const SeenEntry& entry) { watched->record(entry); };
    server->inject(std::move(faults));
  }

  void start_client(const std::string& scheme = "o1tcp://", const std::string& query = "") {
    options.endpoint = scheme + address() + query;
    client = std::make_unique<Client>(options);
  }

  void await_connection() {
    const ClientStatus status = client->wait_ready(kPatience);
    ASSERT_TRUE(status.connected) << status.detail;
  }

  void start() {
    start_worker();
    start_client();
    await_connection();
  }

  /// Leaves the slot decoding with a whole window, which ends at position 20.
  void begin_request(std::uint32_t slot) {
    client->admit(slot);
    write(slot, 12, 20);
    expect_true_drafts(slot, {12, 20});
    drafter->take_seen();
  }

  /// Each row is filled with the low byte of its position plus its slot.
  void write(std::uint32_t slot, std::int64_t begin, std::int64_t end) {
    const std::size_t row_bytes = options.spec.geometry.row_bytes();
    const MutableBytes rows = client->append(slot, begin, static_cast<std::uint32_t>(end - begin));
    for (std::int64_t position = begin; position < end; ++position) {
      std::ranges::fill(rows.subspan((position - begin) * row_bytes, row_bytes), std::byte(position + slot));
    }
  }

  static Ask ask(std::uint32_t slot) { return {.slot = slot, .anchor_token = 7}; }
  const Drafts& draft(const Ask& one) { return client->draft({&one, 1}).drafts.front(); }

  void expect_true(const Drafts& drafts, std::uint32_t slot, Range window) {
    ASSERT_EQ(to_string(drafts.outcome), "drafted");
    EXPECT_EQ(drafts.window_rows, window.size());
    WindowDigest digest;
    for (std::int64_t position = window.begin; position < window.end; ++position) {
      digest.add_row(position, std::vector(options.spec.geometry.row_bytes(), std::byte(position + slot)));
    }
    HashDrafts expected = digest.finish(7, window.end);
    ASSERT_FALSE(drafts.ids.empty());
    for (const std::int32_t id : drafts.ids) {
      expected.advance();
      EXPECT_EQ(id, expected.id(options.spec.geometry.vocab_size));
    }
  }
  void expect_true_drafts(std::uint32_t slot, Range window) { expect_true(draft(ask(slot)), slot, window); }

  /// Of each entry since the last call: "SLOT: FIRST+ROWS FLAGS".
  std::vector<std::string> wire() {
    std::vector<std::string> lines;
    for (const SeenEntry& entry : drafter->take_seen()) {
      lines.push_back(std::to_string(entry.slot) + ": " + std::to_string(entry.first_pos) + "+" +
                      std::to_string(entry.row_count) + (entry.new_generation ? " new" : "") +
                      (entry.resync ? " resync" : "") + (entry.need_draft ? "" : " store"));
    }
    return lines;
  }

  [[nodiscard]] int counter(const char* name) const { return nlohmann::json::parse(server->stats()).at(name); }
  [[nodiscard]] std::string address() const { return "127.0.0.1:" + std::to_string(port); }

  ClientOptions options{
      .spec = {.geometry = {.hidden = 8, .window = 8, .vocab_size = 500, .noise_token = 0, .max_rows = 32}},
      .deadline = kPatience,
      .connect_timeout = kPatience};
  std::uint16_t port = 0;
  std::unique_ptr<WatchedDrafter> drafter;
  std::unique_ptr<Server> server;
  std::unique_ptr<Client> client;
};

}  // namespace dspark::test
