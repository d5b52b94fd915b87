// A seeded engine drives the real client through a simulated world, and holds each draft against its own record of the
// text. DSPARK_SEED=N replays one seed.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "client/driver.hpp"
#include "client/simulated_world.hpp"
#include "drafter/hash_rule.hpp"

namespace dspark::test {
namespace {

using namespace std::chrono_literals;

constexpr int kRoundsPerSeed = 5000;
/// Time for the breaker to open a few times running.
constexpr int kRoundsBetweenDrafts = 1000;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr std::uint64_t kSeeds = 12;
#else
constexpr std::uint64_t kSeeds = 200;
#endif

enum class Bug { none, rewritten_rows_are_not_sent };

/// Every third world is too slow to take a window within the deadline, for as long as it runs.
bool is_slow(std::uint64_t seed) { return seed % 3 == 2; }

Conditions conditions_for(std::uint64_t seed) {
  Conditions conditions{.knows_no_deadlines = seed % 4 == 3};
  if (is_slow(seed) && seed % 2 == 0) return {.per_step = 3ms, .per_row = 1ms, .knows_no_deadlines = seed % 8 == 4};
  if (is_slow(seed)) conditions.link_per_row = 1ms;
  return conditions;
}

/// Rows of 6 bytes straddle the end of a ring, and the smaller row limits force resyncs to come in pieces.
ClientOptions options_for(std::uint64_t seed) {
  Dice dice(~seed);
  const auto between = [&](int lowest, int highest) {
    return static_cast<std::uint32_t>(dice.between(lowest, highest));
  };
  Geometry geometry{.hidden = 3, .taps = {0}, .window = between(1, 12), .num_spec = between(1, 5)};
  geometry.vocab_size = 64;
  geometry.noise_token = 0;
  geometry.max_slots = between(1, 4);
  if (is_slow(seed)) geometry.window = between(60, 90);
  geometry.max_rows =
      seed % 5 == 0 && !is_slow(seed) ? between(2, 12) : geometry.window * between(1, 4) + between(0, 3);
  return {.spec = {.geometry = geometry, .max_model_len = 1500},
          .mode = seed % 6 == 0 ? Mode::sampled : Mode::greedy,
          .want_margins = seed % 6 == 1,
          .bulk_deadline = is_slow(seed) ? 50ms : 500ms,
          .ask_for_spec = PartialSpec{.max_rows = seed % 7 < 3 ? std::optional(geometry.max_rows) : std::nullopt},
          .take_over = true};
}

class SimulatedEngine {
 public:
  SimulatedEngine(std::uint64_t seed, Bug bug, Census& census)
      : options_(options_for(seed)),
        bug_(bug),
        census_(&census),
        dice_(seed << 32),
        slots_(options_.spec, -static_cast<std::uint32_t>(dice_.between(1, 20))),
        world_(options_, seed, census),
        driver_(options_, slots_, world_),
        requests_(geometry().max_slots, {.text = std::vector<std::uint64_t>(options_.spec.max_model_len)}) {
    world_.set_conditions(conditions_for(seed));
  }

  void run_round() {
    world_.advance(dice_.between(0, 100) * 1ms);
    std::vector<Ask> asks;
    for (std::uint32_t slot = 0; slot < requests_.size(); ++slot) {
      if (dice_.one_in(4) && (slot + 1 < requests_.size() || !asks.empty())) continue;
      asks.insert(asks.begin() + dice_.between(0, std::ssize(asks)), move_on(slot));
    }
    const Round& round = exchange(asks, dice_.one_in(100));
    for (std::size_t i = 0; i < asks.size(); ++i) check(asks[i], round.drafts[i]);
  }

  /// However the faults fall, drafts must keep coming while they last.
  void expect_progress() { require(std::exchange(drafted_, 0) > 0, "drafting has stopped"); }

  /// Once the world behaves, no state that the faults left behind may keep a slot from its whole window.
  void expect_recovery() {
    constexpr int kBreakerAndBackoffRounds = 300;
    world_.calm_down();
    for (std::uint32_t slot = 0; slot < requests_.size(); ++slot) {
      move_on(slot);
      const Ask ask{.slot = slot, .anchor_token = 0};
      requests_[slot].decoding = true;
      for (int tries = 0;; ++tries) {
        require(tries < kBreakerAndBackoffRounds, "the client does not recover");
        world_.advance(100ms);
        const Drafts& drafts = exchange({&ask, 1}, false).drafts.front();
        check(ask, drafts);
        if (drafts.outcome == Outcome::drafted && drafts.window_rows == requests_[slot].held_rows) break;
      }
    }
  }

 private:
  struct Request {
    bool admitted = false;
    bool decoding = false;
    /// The first 6 bytes of each are the row of its position.
    std::vector<std::uint64_t> text;
    std::int64_t end = 0;
    /// How many rows before `end` the client must still have.
    std::int64_t held_rows = 0;
    /// Its last drafts came from fewer than that.
    bool lost_rows = false;
  };

  static void require(bool holds, const char* complaint) {
    if (!holds) throw std::runtime_error(complaint);
  }

  [[nodiscard]] const Geometry& geometry() const { return options_.spec.geometry; }
  [[nodiscard]] Bytes row(const Request& request, std::int64_t position) const {
    return bytes_of(request.text[position]).first(geometry().row_bytes());
  }

  void write(std::uint32_t slot, std::int64_t begin, std::int64_t end) {
    Request& request = requests_[slot];
    const std::int64_t end_before = request.end;
    const MutableBytes rows = slots_.append(slot, begin, static_cast<std::uint32_t>(end - begin));
    for (std::int64_t position = begin; position < end; ++position) {
      request.text[position] = dice_.bits();
      copy_bytes(row(request, position), rows.subspan((position - begin) * geometry().row_bytes()));
    }
    const std::int64_t kept =
        begin > end_before ? 0 : std::max<std::int64_t>(0, request.held_rows - (end_before - begin));
    request.held_rows = std::min<std::int64_t>(geometry().window, kept + end - begin);
    request.end = end;
    if (bug_ == Bug::rewritten_rows_are_not_sent && slots_[slot].synced.end == begin) {
      slots_[slot].synced.end = std::clamp(end_before, begin, end);
    }
  }

  void write_some(std::uint32_t slot, std::int64_t begin, std::int64_t most_rows) {
    write(slot, begin, begin + dice_.between(1, std::min<std::int64_t>(most_rows, geometry().window)));
  }

  void release(std::uint32_t slot) {
    slots_.release(slot);
    requests_[slot].admitted = false;
  }

  void admit(std::uint32_t slot) {
    // As if half of all generations had gone by without a round, which makes the worker's look newer.
    if (dice_.one_in(100)) slots_[slot].generation += (1U << 31) + 1;
    slots_.admit(slot);
    if (slots_[slot].generation == 0) ++(*census_)["generation wraps"];
    Request& request = requests_[slot];
    request.admitted = true;
    request.decoding = false;
    request.end = request.held_rows = 0;
  }

  void resume(std::uint32_t slot, std::int64_t anchor_pos) {
    Request& request = requests_[slot];
    const Resumption resumption = slots_.resume(slot, anchor_pos);
    const std::int64_t rows_left = anchor_pos > request.end ? 0 : request.held_rows - (request.end - anchor_pos);
    require(resumption.anchored == (rows_left > 0), "resume misjudges the rows held");
    request.decoding = resumption.anchored;
    if (resumption.anchored) {
      request.held_rows = rows_left;
      request.end = anchor_pos;
      return;
    }
    write(slot, resumption.prefill_from, anchor_pos);
    require(request.held_rows == std::min<std::int64_t>(geometry().window, anchor_pos), "resume asks for too little");
  }

  /// What an engine does to a slot between two rounds.
  Ask move_on(std::uint32_t slot) {
    Request& request = requests_[slot];
    if (request.admitted && (dice_.one_in(60) || request.end > options_.spec.max_model_len - 200)) release(slot);
    if (!request.admitted) {
      admit(slot);
      write_some(slot, dice_.one_in(2) ? 0 : dice_.between(0, 1200), geometry().window);
    } else if (!request.decoding) {
      write_some(slot, request.end + (dice_.one_in(2) ? 0 : dice_.between(1, 50)), geometry().window);
    } else if (dice_.one_in(30)) {
      resume(slot, std::max<std::int64_t>(1, request.end + dice_.between(-15, 5)));
    } else if (!dice_.one_in(30)) {
      const std::int64_t rollback = dice_.one_in(15) ? dice_.between(0, std::min<std::int64_t>(request.end, 15)) : 0;
      write_some(slot, request.end - rollback, geometry().num_spec + 1);
    }
    request.decoding |= dice_.one_in(2);
    if (!request.decoding) return {.slot = slot};
    return {.slot = slot,
            .anchor_token = static_cast<std::int32_t>(dice_.between(0, geometry().vocab_size - 1)),
            .wanted = static_cast<std::uint8_t>(dice_.between(0, geometry().num_spec)),
            .sample = options_.mode == Mode::sampled && dice_.one_in(4),
            .seed = static_cast<std::int64_t>(dice_.bits())};
  }

  const Round& exchange(std::span<const Ask> asks, bool cancel_one) {
    const Time latest = world_.now() + options_.bulk_deadline;
    driver_.begin(asks, world_.now(), true);
    if (cancel_one) release(asks.front().slot);
    for (Duration pause = 2ms;; pause += pause / 2) {
      if (const Round* round = driver_.poll(world_.now())) return *round;
      require(world_.now() < latest, "a round outlasts its deadline");
      world_.advance(pause);
    }
  }

  void check(const Ask& ask, const Drafts& drafts) {
    ++(*census_)[to_string(drafts.outcome)];
    require(drafts.outcome != Outcome::disabled, "the client gives up");
    require(drafts.ids.empty() == (drafts.outcome != Outcome::drafted), "the drafts contradict the outcome");
    Request& request = requests_[ask.slot];
    const bool had_lost_rows = std::exchange(request.lost_rows, false);
    if (drafts.outcome != Outcome::drafted) return;
    ++drafted_;
    require(request.admitted, "a released slot gets drafts");
    require(drafts.window_rows <= request.held_rows, "the drafts rest on rows that the engine never gave");
    // A partial window must be right too, unless it is the count itself that was damaged.
    const bool full = drafts.window_rows == std::min<std::int64_t>(geometry().window, request.end);
    if (!full && world_.flipped_a_bit()) return;
    request.lost_rows = drafts.window_rows < request.held_rows;
    require(!had_lost_rows || !request.lost_rows, "rows that the worker lost are not sent again");
    ++(*census_)[full ? "full windows checked" : "partial windows checked"];

    WindowDigest digest;
    for (std::int64_t position = request.end - drafts.window_rows; position < request.end; ++position) {
      digest.add_row(position, row(request, position));
    }
    HashDrafts expected = digest.finish(ask.anchor_token.value_or(-1), request.end);
    require(drafts.ids.size() == (ask.wanted == 0 ? geometry().num_spec : ask.wanted), "the count of drafts is wrong");
    for (std::size_t j = 0; j < drafts.ids.size(); ++j) {
      expected.advance();
      require(drafts.confidences[j] == expected.confidence() &&
                  (ask.sample || drafts.ids[j] == expected.id(geometry().vocab_size)),
              "a draft is not the hash of the true window");
    }
  }

  ClientOptions options_;
  Bug bug_;
  Census* census_;
  Dice dice_;
  client::Slots slots_;
  SimulatedWorld world_;
  client::Driver driver_;
  std::vector<Request> requests_;
  std::uint64_t drafted_ = 0;
};

/// What went wrong; empty if nothing did.
std::string simulate(std::uint64_t seed, Bug bug, Census& census) {
  int round = 0;
  try {
    SimulatedEngine engine(seed, bug, census);
    while (round < kRoundsPerSeed) {
      engine.run_round();
      if (++round % kRoundsBetweenDrafts == 0) engine.expect_progress();
    }
    engine.expect_recovery();
    census["rounds"] += kRoundsPerSeed;
    return {};
  } catch (const std::exception& error) {
    return fmt::format("DSPARK_SEED={}, round {}: {}", seed, round, error.what());
  }
}

TEST(Simulator, EveryDraftIsTheHashOfTheTrueWindow) {
  Census census;
  if (const char* seed = std::getenv("DSPARK_SEED")) {  // NOLINT(concurrency-mt-unsafe): there is one thread.
    ASSERT_EQ(simulate(std::stoull(seed), Bug::none, census), "");
    return;
  }
  for (std::uint64_t seed = 1; seed <= kSeeds; ++seed) ASSERT_EQ(simulate(seed, Bug::none, census), "");
  for (const auto& [what, count] : census) fmt::print("{:>9} {}\n", count, what);

  EXPECT_GT(census["full windows checked"], census["rounds"] / 2);
  for (const char* what :
       {"request is lost", "request is late", "request is cut", "reply is lost", "reply is late", "reply is cut",
        "reply is corrupted", "worker restarts", "drafter restarts", "generation wraps", "stale generation", "stored",
        "disconnected", "timeout", "breaker_open", "deferred", "worker_error", "bad_reply", "released"}) {
    EXPECT_GT(census[what], 0) << what;
  }
}

TEST(Simulator, FindsAPlantedBugAndNamesTheSeed) {
  Census census;
  const std::string failure = simulate(1, Bug::rewritten_rows_are_not_sent, census);
  EXPECT_THAT(failure, testing::MatchesRegex("DSPARK_SEED=1, round [0-9]+: a draft is not the hash.*"));
  EXPECT_EQ(simulate(1, Bug::rewritten_rows_are_not_sent, census), failure);
}

}  // namespace
}  // namespace dspark::test
