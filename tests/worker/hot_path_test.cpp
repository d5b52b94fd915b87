// Over real sockets, a STEP allocates nothing and its rows reach the drafter where the kernel wrote them.
#include <gtest/gtest.h>

#include <atomic>
#include <cstring>

#include "base/bytes.hpp"
#include "dspark/client.hpp"
#include "dspark/server.hpp"
#include "support/allocations.hpp"
#include "transport/tcp/uring.hpp"

namespace dspark {
namespace {

using namespace std::chrono_literals;

/// Wraps the hash drafter, and looks around from the data thread.
class Witness final : public Drafter {
 public:
  explicit Witness(const Spec& spec) : inner_(make_hash_drafter(spec)) {}

  [[nodiscard]] Spec spec() const override { return inner_->spec(); }
  void prepare(const Arena& arena) override { arena_ = arena.bytes; }
  void begin_session(std::uint32_t max_model_len, Mode mode) override { inner_->begin_session(max_model_len, mode); }
  void step(const Batch& batch) override {
    allocations = test::allocations_on_this_thread();
    if (copies_arena) arena_copy.assign(arena_.begin(), arena_.end());
    rows_offset = batch.rows.data() - arena_.data();
    inner_->step(batch);
  }

  /// Only the data thread may read the arena itself, since the next message overwrites it.
  std::atomic<bool> copies_arena{false};
  std::vector<std::byte> arena_copy;
  std::atomic<std::uint64_t> allocations{0};
  std::atomic<std::ptrdiff_t> rows_offset{0};

 private:
  std::unique_ptr<Drafter> inner_;
  Bytes arena_;
};

class HotPath : public testing::TestWithParam<std::tuple<TcpIo, const char*, Mode>> {
 protected:
  /// Fills the new row of each slot with `filling`.
  void run_round(std::byte filling) {
    std::array<Ask, 4> asks;
    for (std::uint32_t slot = 0; slot < asks.size(); ++slot) {
      std::ranges::fill(client.append(slot, position, 1), filling);
      asks[slot] = {.slot = slot, .anchor_token = 1, .sample = mode == Mode::sampled};
    }
    ++position;
    for (const Drafts& drafts : client.draft(asks).drafts) ASSERT_EQ(drafts.outcome, Outcome::drafted);
  }

  void SetUp() override {
    ASSERT_TRUE(client.wait_ready(60s).connected);
    for (std::uint32_t slot = 0; slot < 4; ++slot) client.admit(slot);
  }

  Spec spec{.geometry = {.hidden = 64, .window = 8, .vocab_size = 100, .noise_token = 0}};
  Mode mode = std::get<Mode>(GetParam());
  Witness witness{spec};
  Server server{{.network = {.listen = {"127.0.0.1:0"},
                             .tcp_io = std::get<TcpIo>(GetParam()),
                             .rdma = RdmaUse::off,
                             .max_connections = 2,
                             .spin = 0ms}},
                witness};
  Client client{{.endpoint = std::get<1>(GetParam()) + std::string("://127.0.0.1:") + std::to_string(server.port()),
                 .spec = spec,
                 .mode = mode,
                 .deadline = 60s,
                 .connect_timeout = 60s}};
  std::int64_t position = 0;
};

TEST_P(HotPath, AStepAllocatesNothing) {
  run_round({});
  const std::uint64_t before = witness.allocations;
  // The session's log line was allocated, which shows that the count is live.
  ASSERT_GT(before, 0U);
  for (int round = 0; round < 100; ++round) run_round({});
  EXPECT_EQ(witness.allocations, before);
}

TEST_P(HotPath, TheDrafterReadsTheOnlyCopyOfTheRows) {
  constexpr std::byte kMark{0xA7};
  run_round({});
  witness.copies_arena = true;
  run_round(kMark);
  // Reading this also makes the copy visible to this thread.
  ASSERT_GT(witness.rows_offset, 0);
  const Bytes arena = witness.arena_copy;
  const std::vector<std::byte> rows(4 * spec.geometry.row_bytes(), kMark);
  const auto find_from = [&](std::ptrdiff_t offset) {
    const Bytes rest = arena.subspan(static_cast<std::size_t>(offset));
    return ::memmem(rest.data(), rest.size(), rows.data(), rows.size());
  };
  EXPECT_EQ(find_from(0), arena.data() + witness.rows_offset);
  EXPECT_EQ(find_from(witness.rows_offset + 1), nullptr);
  EXPECT_EQ(witness.rows_offset % 64, 0);
  // The rest of the message still lies in front of them, so this is the receive buffer itself.
  const std::ptrdiff_t prefix_bytes = mode == Mode::sampled ? 288 : 224;
  EXPECT_EQ(std::memcmp(arena.data() + witness.rows_offset - prefix_bytes, "DSP1", 4), 0);
}

/// Docker's default profile forbids io_uring.
std::vector<TcpIo> allowed_tcp_ios() try {
  std::ignore = transport::Uring(1);
  return {TcpIo::uring, TcpIo::sockets};
} catch (const std::runtime_error&) {
  return {TcpIo::sockets};
}

INSTANTIATE_TEST_SUITE_P(Each, HotPath,
                         testing::Combine(testing::ValuesIn(allowed_tcp_ios()), testing::Values("tcp", "o1tcp", "shm"),
                                          testing::Values(Mode::greedy, Mode::sampled)));

}  // namespace
}  // namespace dspark
