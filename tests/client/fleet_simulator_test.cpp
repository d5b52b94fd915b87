// Several real clients on several real workers, on a fake clock, with kills, drains and upgrades. No draft may be
// wrong.
#include <gtest/gtest.h>

#include <list>

#include "client/direct_link.hpp"
#include "client/driver.hpp"
#include "client/simulated_world.hpp"
#include "drafter/hash_rule.hpp"

namespace dspark::test {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t kWorkers = 3, kEngines = 6, kPlaces = 3, kSlotsEach = 2;

Spec spec_with(std::uint32_t max_slots, std::uint8_t weights) {
  return {.geometry = {.hidden = 3,
                       .taps = {0},
                       .window = 100,
                       .num_spec = 3,
                       .vocab_size = 64,
                       .noise_token = 0,
                       .max_slots = max_slots,
                       .max_rows = 256},
          .identity = {weights}};
}

ClientOptions engine_options() {
  return {.spec = spec_with(kSlotsEach, 0), .bulk_deadline = 100ms, .ask_for_spec = PartialSpec{}};
}

struct FleetWorker {
  FleetWorker(std::uint8_t weights, TimeSource clock)
      : drafter(make_hash_drafter(spec_with(kPlaces * kSlotsEach, weights))),
        direct(*drafter, kPlaces, std::move(clock)) {}

  std::unique_ptr<Drafter> drafter;
  DirectWorker direct;
};

struct Fleet {
  Time now = Clock::now();
  std::array<std::unique_ptr<FleetWorker>, kWorkers> workers;
};

class FleetEngine final : private SimulatedBackground {
 public:
  FleetEngine(Fleet& fleet, std::uint64_t seed, Census& census)
      : SimulatedBackground(engine_options(), seed),
        fleet_(&fleet),
        census_(&census),
        dice_(seed),
        slots_(options_.spec, 1),
        driver_(options_, slots_, *this) {
    for (std::uint32_t slot = 0; slot < kSlotsEach; ++slot) slots_.admit(slot);
  }

  void tick() {
    connect_if_due();
    if (asks_.empty()) return begin_round();
    const Round* round = driver_.poll(fleet_->now);
    if (round == nullptr) return;
    for (const Ask& ask : std::exchange(asks_, {})) check(ask.slot, round->drafts[ask.slot]);
  }

 private:
  void begin_round() {
    for (std::uint32_t slot = 0; slot < kSlotsEach; ++slot) {
      std::vector<std::uint64_t>& text = texts_[slot];
      if (dice_.one_in(100)) {
        slots_.release(slot);
        slots_.admit(slot);
        text.clear();
      }
      for (std::int64_t count = dice_.between(1, text.empty() ? 150 : 4); count > 0; --count) {
        text.push_back(dice_.bits());
        copy_bytes(row(text.back()), slots_.append(slot, std::ssize(text) - 1, 1));
      }
      asks_.push_back({.slot = slot, .anchor_token = 7});
    }
    driver_.begin(asks_, fleet_->now, true);
  }

  [[nodiscard]] Bytes row(const std::uint64_t& value) const {
    return bytes_of(value).first(options_.spec.geometry.row_bytes());
  }

  void check(std::uint32_t slot, const Drafts& drafts) {
    ++(*census_)[to_string(drafts.outcome)];
    if (drafts.outcome != Outcome::drafted) return;
    const std::vector<std::uint64_t>& text = texts_[slot];
    WindowDigest digest;
    for (std::size_t at = text.size() - std::min<std::size_t>(text.size(), options_.spec.geometry.window);
         at < text.size(); ++at) {
      digest.add_row(static_cast<std::int64_t>(at), row(text[at]));
    }
    HashDrafts expected = digest.finish(7, std::ssize(text));
    for (const std::int32_t id : drafts.ids) {
      expected.advance();
      if (id != expected.id(options_.spec.geometry.vocab_size)) ++(*census_)["wrong"];
    }
  }

  std::vector<std::string> find_workers() override { return {"0", "1", "2"}; }
  transport::Dialed dial(const std::string& endpoint, MessageLimits /*limits*/, Duration /*timeout*/) override {
    const auto& worker = fleet_->workers.at(std::stoul(endpoint));
    if (!worker || dice_.one_in(10)) throw std::runtime_error("unreachable");
    return {std::make_unique<DirectLink>(worker->direct, [this] { return now(); }), endpoint};
  }
  void reconnect(client::Session session, std::string_view why) override {
    ++(*census_)[why];
    SimulatedBackground::reconnect(std::move(session), why);
  }
  [[nodiscard]] Time now() const override { return fleet_->now; }

  Fleet* fleet_;
  Census* census_;
  Dice dice_;
  ClientOptions options_ = engine_options();
  std::array<std::vector<std::uint64_t>, kSlotsEach> texts_;
  std::vector<Ask> asks_;
  client::Slots slots_;
  client::Driver driver_;
};

void run_fleet(std::uint64_t seed, Census& census) {
  Dice dice(seed);
  Fleet fleet;
  std::array<Time, kWorkers> frozen_until{};
  std::array<Time, kWorkers> ends_at{};
  std::list<FleetEngine> engines;
  for (std::uint64_t index = 0; index < kEngines; ++index) engines.emplace_back(fleet, seed * kEngines + index, census);
  for (int tick = 0; tick < 3000; ++tick) {
    fleet.now += 10ms;
    for (std::size_t index = 0; index < kWorkers; ++index) {
      auto& worker = fleet.workers[index];
      if (!worker) {
        if (tick > 0 && !dice.one_in(50)) continue;
        worker = std::make_unique<FleetWorker>(static_cast<std::uint8_t>(dice.between(0, 2)),
                                               [&fleet] { return fleet.now; });
        ends_at[index] = fleet.now + dice.between(2, 40) * 1s;
      }
      if (dice.one_in(1000)) frozen_until[index] = fleet.now + dice.between(1, 500) * 1ms;
      if (fleet.now + 1s >= ends_at[index] && dice.one_in(100)) worker->direct.drain();
      while (fleet.now >= frozen_until[index] && worker->direct.has_work()) worker->direct.take_turn();
      if (fleet.now < ends_at[index]) continue;
      census["merged steps"] += worker->direct.figures().merged_steps.get();
      worker.reset();
    }
    for (FleetEngine& engine : engines) engine.tick();
  }
}

TEST(FleetSimulator, NoDraftIsWrongAndMostRoundsAreDrafted) {
  set_log_level("off");
  Census census;
  for (std::uint64_t seed = 1; seed <= 10; ++seed) run_fleet(seed, census);
  EXPECT_EQ(census["wrong"], 0);
  for (const char* event : {"merged steps", "timeout", "cut", "the worker is draining"})
    EXPECT_GT(census[event], 0) << event;
  EXPECT_GT(census["drafted"], 4 * (census["disconnected"] + census["breaker_open"]));
}

}  // namespace
}  // namespace dspark::test
