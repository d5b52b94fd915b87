// The work that involves no network: a whole round, and the two rings that rows pass through.
#include <benchmark/benchmark.h>

#include "client/pending_round.hpp"
#include "drafter/row_ring.hpp"
#include "support/direct_worker.hpp"

namespace dspark {
namespace {

constexpr std::uint32_t kRequests = 4, kRowsPerRequest = 5, kSession = 1;

/// Whole rounds of four requests that advance by five rows, against `null`: the client's part and the worker's, with a
/// copy in place of the network. The rows are narrow, so that moving them counts for little.
class Rounds {
 public:
  Rounds() {
    const std::vector<std::byte> hello =
        protocol::make_hello(spec_, Mode::greedy, "bench", protocol::kReleases | protocol::kDeadlines);
    std::vector<std::byte> message(sizeof(protocol::Header));
    store(message, 0,
          protocol::Header{.op = protocol::Op::hello,
                           .seq = ++seq_,
                           .session = kSession,
                           .body_bytes = static_cast<std::uint32_t>(hello.size())});
    message.insert(message.end(), hello.begin(), hello.end());
    worker_.answer(message);
    for (std::uint32_t slot = 0; slot < kRequests; ++slot) {
      slots_.admit(slot);
      asks_.push_back({.slot = slot, .anchor_token = 1});
    }
  }

  /// Whether it gave drafts.
  bool run_one_round() {
    for (const Ask& ask : asks_) slots_.append(ask.slot, position_, kRowsPerRequest);
    position_ += kRowsPerRequest;
    slots_.check(asks_, Mode::greedy);
    pending_.open(asks_, kRequests, spec_.geometry.window);
    const transport::Call call =
        pending_.make_step(kSession, ++seq_, {spec_.geometry.max_rows, client::Pacer().budget(kDeadline), true});
    pending_.set_deadlines(Time{}, kDeadline, kDeadline);
    message_.assign(call.prefix.begin(), call.prefix.end());
    for (const Bytes piece : call.pieces) message_.insert(message_.end(), piece.begin(), piece.end());
    return pending_.settle(worker_.answer(message_).subspan(sizeof(protocol::Header))).any_drafted;
  }

 private:
  static constexpr std::chrono::milliseconds kDeadline{50};

  Spec spec_{.geometry = {.hidden = 8, .taps = {0}}, .max_model_len = ~0U};
  std::unique_ptr<Drafter> drafter_ = make_null_drafter(spec_);
  test::DirectWorker worker_{*drafter_};
  client::Slots slots_{spec_, 1};
  client::PendingRound pending_{{.spec = spec_}, slots_};
  std::vector<Ask> asks_;
  std::vector<std::byte> message_;
  std::uint64_t seq_ = 0;
  std::int64_t position_ = 0;
};

/// Not inlined, so that a test can count its instructions by name.
[[gnu::noinline]] bool run_counted_round(Rounds& rounds) { return rounds.run_one_round(); }

void whole_round_4x5(benchmark::State& state) {
  constexpr int kRoundsThatGrowTheBuffers = 64;
  Rounds rounds;
  for (int i = 0; i < kRoundsThatGrowTheBuffers; ++i) rounds.run_one_round();
  for ([[maybe_unused]] auto iteration : state) {
    if (!run_counted_round(rounds)) state.SkipWithError("a round gave no drafts");
  }
}
BENCHMARK(whole_round_4x5);
BENCHMARK(whole_round_4x5)->Name("counted_whole_round_4x5")->Iterations(1000);

Spec spec_of(const benchmark::State& state) {
  const auto window = static_cast<std::uint32_t>(state.range(1));
  return {
      .geometry = {.window = window, .max_slots = static_cast<std::uint32_t>(state.range(0)), .max_rows = 32 * window},
      .max_model_len = ~0U};
}

void slots_and_windows(benchmark::internal::Benchmark* shapes) {
  shapes->ArgNames({"slots", "window"})->Args({4, 128})->Args({32, 128})->Args({4, 1280});
}

/// Every slot takes five rows a round, and the items are rows. The first window is not timed, since a large ring takes
/// its page faults then.
template <typename RoundAt>
void run_rounds(benchmark::State& state, const Geometry& geometry, RoundAt round_at) {
  std::int64_t position = 0;
  for (; position < geometry.window; position += kRowsPerRequest) round_at(position);
  for ([[maybe_unused]] auto iteration : state) round_at(std::exchange(position, position + kRowsPerRequest));
  state.SetItemsProcessed(state.iterations() * kRowsPerRequest * geometry.max_slots);
}

void ring_helper(benchmark::State& state) {
  const Geometry geometry = spec_of(state).geometry;
  RowRing ring(geometry);
  const std::vector<std::byte> rows(kRowsPerRequest * geometry.row_bytes(), std::byte{1});
  run_rounds(state, geometry, [&](std::int64_t position) {
    for (std::uint32_t slot = 0; slot < geometry.max_slots; ++slot) {
      ring.store({.first_pos = position, .slot = slot, .row_count = kRowsPerRequest}, rows);
    }
  });
}
BENCHMARK(ring_helper)->Apply(slots_and_windows);

/// The client's work in a round, with a made-up reply in place of the network. With `writes`, that includes the
/// caller's writing of the rows.
void client_round(benchmark::State& state, bool writes) {
  const Spec spec = spec_of(state);
  const std::uint32_t slot_count = spec.geometry.max_slots;
  client::Slots slots(spec, 1);
  client::PendingRound pending({.spec = spec}, slots);
  protocol::StepReply reply(spec.geometry);
  std::vector<std::byte> reply_body(protocol::reply_limit_bytes(spec.geometry));
  const std::vector<std::byte> rows(kRowsPerRequest * spec.geometry.row_bytes(), std::byte{1});
  std::vector<Ask> asks;
  for (std::uint32_t slot = 0; slot < slot_count; ++slot) {
    slots.admit(slot);
    asks.push_back({.slot = slot, .anchor_token = 1});
  }
  run_rounds(state, spec.geometry, [&](std::int64_t position) {
    for (std::uint32_t slot = 0; slot < slot_count; ++slot) {
      const MutableBytes place = slots.append(slot, position, kRowsPerRequest);
      if (writes) copy_bytes(rows, place);
      reply.entries[slot] = {.window_rows = static_cast<std::uint16_t>(slots[slot].held.size()),
                             .generation = slots[slot].generation};
    }
    slots.check(asks, Mode::greedy);
    pending.open(asks, slot_count, spec.geometry.window);
    const transport::Call call =
        pending.make_step(kSession, static_cast<std::uint64_t>(position) + 1,
                          {spec.geometry.max_rows, client::Pacer().budget(std::chrono::seconds{1})});
    reply.head = {load<protocol::StepHead>(call.prefix, sizeof(protocol::Header)).step_id,
                  static_cast<std::uint16_t>(slot_count), static_cast<std::uint16_t>(spec.geometry.num_spec)};
    if (!pending.settle(Bytes(reply_body).first(protocol::write_step_reply(reply, reply_body))).any_drafted) {
      state.SkipWithError("a round gave no drafts");
    }
  });
}
BENCHMARK_CAPTURE(client_round, bookkeeping, false)->Apply(slots_and_windows);
BENCHMARK_CAPTURE(client_round, with_writing, true)->Apply(slots_and_windows);

}  // namespace
}  // namespace dspark
