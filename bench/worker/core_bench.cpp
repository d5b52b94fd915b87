// The work that involves no network: the state machine, and the two rings that rows pass through.
#include <benchmark/benchmark.h>

#include "client/pending_round.hpp"
#include "drafter/row_ring.hpp"
#include "worker/sessions/state_machine.hpp"

namespace dspark {
namespace {

constexpr std::uint32_t kRequests = 4, kRowsPerRequest = 5, kSession = 1;

/// Four requests that advance by five rows a step, against `null`.
class Steps {
 public:
  Steps() {
    const std::vector<std::byte> hello = protocol::make_hello(spec_, Mode::greedy, "bench");
    copy_bytes(hello, body());
    machine_.begin(protocol::parse_message(sealed(protocol::Op::hello, hello.size())), reply_);
    step_.head = {.entry_count = kRequests,
                  .row_count = kRequests * kRowsPerRequest,
                  .row_bytes = static_cast<std::uint32_t>(spec_.geometry.row_bytes())};
    for (std::uint8_t slot = 0; slot < kRequests; ++slot) {
      step_.entries[slot] = {.slot = slot, .flags = protocol::kNeedDraft, .verified = 5, .row_count = kRowsPerRequest};
    }
    body_bytes_ = protocol::write_step_prefix(step_, body()) + std::size_t{step_.head.row_count} * step_.head.row_bytes;
  }

  /// Not inlined, so that a test can count its instructions by name.
  [[gnu::noinline]] void run_one_step() {
    for (std::size_t i = 0; i < kRequests; ++i) {
      const std::size_t entry = protocol::step_table_bytes(i, false);
      store(body(), entry + offsetof(protocol::StepEntry, first_pos), position_);
      store(body(), entry + offsetof(protocol::StepEntry, anchor_pos), position_ + kRowsPerRequest);
    }
    position_ += kRowsPerRequest;
    machine_.begin(protocol::parse_message(sealed(protocol::Op::step, body_bytes_)), reply_);
    drafter_->step(machine_.batch());
    machine_.finish(false, {}, reply_);
  }

  [[nodiscard]] bool all_were_ok(std::uint64_t steps) const {
    return counters_.drafted_requests.get() == kRequests * steps && counters_.partial_windows.get() == 0;
  }

 private:
  MutableBytes body() { return MutableBytes(request_).subspan(sizeof(protocol::Header)); }
  Bytes sealed(protocol::Op op, std::size_t body_bytes) {
    store(request_, 0,
          protocol::Header{
              .op = op, .seq = ++seq_, .session = kSession, .body_bytes = static_cast<std::uint32_t>(body_bytes)});
    return Bytes(request_).first(sizeof(protocol::Header) + body_bytes);
  }

  Spec spec_{.max_model_len = ~0U};
  std::unique_ptr<Drafter> drafter_ = make_null_drafter(spec_);
  worker::Counters counters_;
  worker::StateMachine machine_{{drafter_->spec()}, "bench", counters_};
  std::vector<std::byte> request_ = std::vector<std::byte>(1 << 20);
  std::vector<std::byte> reply_ = std::vector<std::byte>(1 << 16);
  protocol::StepRequest step_;
  std::size_t body_bytes_ = 0;
  std::uint64_t seq_ = 0;
  std::int64_t position_ = 0;
};

void state_machine_4x5(benchmark::State& state) {
  Steps steps;
  for ([[maybe_unused]] auto iteration : state) steps.run_one_step();
  if (!steps.all_were_ok(static_cast<std::uint64_t>(state.iterations()))) state.SkipWithError("an entry was not OK");
}
BENCHMARK(state_machine_4x5);
BENCHMARK(state_machine_4x5)->Name("counted_state_machine_4x5")->Iterations(1000);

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
    pending.open(asks);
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
