// Each round begins and ends with every slot free, and a step is repeated until it is answered. So the traffic depends
// on the seed alone, whatever outages there are.
#include "tools/hammer.hpp"

#include <fmt/format.h>

#include <fmt/ranges.h>
#include <future>

#include <numeric>
#include <random>
#include <thread>

#include "base/setting_error.hpp"
#include "client/background_thread.hpp"
#include "tools/bare_connection.hpp"
#include "tools/progress_line.hpp"
#include "tools/rows.hpp"

namespace dspark::tools {
namespace {

using Slots = std::vector<std::uint32_t>;

constexpr int kDecodeSteps = 3;
constexpr std::uint32_t kMostReplacements = 64;
constexpr std::uint64_t kCanaryText = 0;

class Hammer {
 public:
  Hammer(const Remote& remote, const HammerOptions& options)
      : remote_(remote),
        options_(options),
        geometry_(remote.spec.geometry),
        engine_(remote, options.expect_hash),
        connection_(remote, true),
        all_slots_(geometry_.max_slots) {
    std::iota(all_slots_.begin(), all_slots_.end(), 0);
  }

  CheckedEngine& engine() { return engine_; }

  void take_baseline() {
    baseline_ = canary(0);
    for (const std::uint32_t slot : all_slots_) check_canary(slot);
  }

  void run_round(std::uint64_t number, Traffic traffic) {
    random_.seed(scrambled(options_.seed) + number);
    switch (traffic) {
      case Traffic::prefix:
        grow_shared_prefix();
        break;
      case Traffic::burst:
        decode_around([] {});
        break;
      case Traffic::cut:
        decode_around([this] { cut_off_request(); });
        break;
      case Traffic::oversubscribe:
        oversubscribe();
        break;
      case Traffic::idle:
        decode_around([this] { idle(); });
        break;
      case Traffic::rollback:
        follow_up();
        break;
    }
    for (const std::uint32_t slot : all_slots_) engine_.release(slot);
    check_canary(any_slot());
  }

 private:
  /// The standard distributions differ between libraries, and a seed must not.
  std::int64_t between(std::int64_t lowest, std::int64_t highest) {
    return lowest + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(highest - lowest + 1));
  }
  std::uint32_t any_slot() { return static_cast<std::uint32_t>(between(0, geometry_.max_slots - 1)); }
  [[nodiscard]] std::int64_t limit() const { return remote_.spec.max_model_len; }
  [[nodiscard]] Range window_before(std::int64_t end) const {
    return {std::max<std::int64_t>(0, end - geometry_.window), end};
  }

  void draft(const Slots& slots) {
    std::vector<Ask> asks;
    for (const std::uint32_t slot : slots) {
      asks.push_back({.slot = slot,
                      .anchor_token = static_cast<std::int32_t>(between(0, geometry_.vocab_size - 1)),
                      .wanted = static_cast<std::uint8_t>(between(0, geometry_.num_spec)),
                      .sample = between(0, 3) > 0 && remote_.mode == Mode::sampled,
                      .seed = static_cast<std::int64_t>(random_())});
    }
    engine_.step(std::move(asks));
  }

  /// A prompt that is short, or long and prefilled in two chunks.
  void admit(std::uint32_t slot) {
    engine_.admit(slot);
    const bool is_short = between(0, 1) == 0;
    const std::int64_t length = between(1, is_short ? geometry_.window : limit());
    if (!is_short) {
      engine_.write(slot, window_before(between(1, length)), random_());
      engine_.step({{.slot = slot}});
    }
    engine_.write(slot, window_before(length), random_());
  }

  void admit_all() {
    for (const std::uint32_t slot : all_slots_) admit(slot);
    draft(all_slots_);
  }

  void decode(int steps) {
    for (int step = 0; step < steps; ++step) {
      for (const std::uint32_t slot : all_slots_) {
        const std::int64_t begin = engine_.window(slot).end;
        const std::int64_t end =
            std::min(limit(), begin + between(1, std::min(geometry_.num_spec + 1, geometry_.window)));
        if (begin < end) engine_.write(slot, {begin, end}, random_());
      }
      draft(all_slots_);
    }
  }

  /// The windows must come through whatever happens in between.
  template <typename Event>
  void decode_around(Event event) {
    admit_all();
    decode(kDecodeSteps);
    event();
    decode(kDecodeSteps);
  }

  /// As with a prefix cache, each request sends only the end of a prompt that all share, and then goes its own way.
  void grow_shared_prefix() {
    prefix_length_ = (prefix_length_ + between(0, geometry_.window)) % limit() + 1;
    for (const std::uint32_t slot : all_slots_) {
      engine_.admit(slot);
      const Range whole = window_before(prefix_length_);
      engine_.write(slot, {between(whole.begin, whole.end - 1), whole.end}, options_.seed);
      draft({slot});
    }
    decode(kDecodeSteps);
  }

  void oversubscribe() {
    admit_all();
    for (std::uint32_t waiting = std::min(2 * geometry_.max_slots, kMostReplacements); waiting > 0; --waiting) {
      const std::uint32_t slot = any_slot();
      engine_.release(slot);
      admit(slot);
      decode(1);
    }
  }

  /// Some go back within their windows, and some beyond.
  void follow_up() {
    admit_all();
    for (const bool drafts_without_rows : {true, false}) {
      decode(kDecodeSteps);
      for (const std::uint32_t slot : all_slots_) {
        const Range held = engine_.window(slot);
        engine_.resume(slot, between(std::max<std::int64_t>(1, held.begin - geometry_.window / 2), held.end),
                       random_());
      }
      if (drafts_without_rows) draft(all_slots_);
    }
    decode(kDecodeSteps);
  }

  void idle() {
    engine_.note(fmt::format("idle for {} ms", whole_ms(options_.idle)));
    std::this_thread::sleep_for(options_.idle);
  }

  void cut_off_request() {
    const std::int64_t percent = between(1, 99);
    engine_.note(fmt::format("on another connection, cut a request off at {} %", percent));
    for (const Time give_up_at = Clock::now() + remote_.timeout;;) {
      try {
        connection_.connect();
        return connection_.cut_off_request(static_cast<double>(percent) / 100);
      } catch (const std::runtime_error&) {
        if (Clock::now() >= give_up_at) throw;
        std::this_thread::sleep_for(std::chrono::milliseconds{50});
      }
    }
  }

  /// Always one whole window, alone in its steps, so that a real model does the same arithmetic every time.
  CheckedEngine::Tokens canary(std::uint32_t slot) {
    engine_.note("canary");
    engine_.admit(slot);
    engine_.write(slot, window_before(geometry_.window), kCanaryText);
    CheckedEngine::Tokens tokens = engine_.step({{.slot = slot, .anchor_token = 0}});
    engine_.release(slot);
    return tokens;
  }

  void check_canary(std::uint32_t slot) {
    const CheckedEngine::Tokens tokens = canary(slot);
    if (tokens == baseline_) return;
    throw Corruption(fmt::format("the canary gave [{}] in slot {}, but its baseline is [{}]", fmt::join(tokens, ", "),
                                 slot, fmt::join(baseline_, ", ")));
  }

  const Remote& remote_;
  const HammerOptions& options_;
  const Geometry& geometry_;
  CheckedEngine engine_;
  BareConnection connection_;
  Slots all_slots_;
  std::mt19937_64 random_;
  CheckedEngine::Tokens baseline_;
  std::int64_t prefix_length_ = 0;
};

std::vector<Traffic> cycle_without(const std::set<Traffic>& skip) {
  std::vector<Traffic> cycle;
  for (std::size_t i = 0; i < kTrafficNames.size(); ++i) {
    if (!skip.contains(static_cast<Traffic>(i))) cycle.push_back(static_cast<Traffic>(i));
  }
  if (cycle.empty()) throw SettingError({"skip"}, "every kind of round is skipped; skip fewer");
  return cycle;
}

/// Nothing if the worker cannot tell it. Throws std::runtime_error if no worker answers.
std::optional<protocol::Offer> await_offer(const Remote& remote) {
  client::BackgroundThread background(remote.client_options(""));
  background.seek_offer();
  const client::BackgroundThread::Report report = background.await(Clock::now() + remote.timeout);
  if (!report.offer && !report.disabled) throw std::runtime_error(report.detail);
  return report.offer;
}

HammerReport hammer_as_one_engine(Remote remote, const HammerOptions& options) {
  using Verdict = HammerReport::Verdict;
  const std::vector<Traffic> cycle = cycle_without(options.skip);
  const std::optional<protocol::Offer> offer = await_offer(remote);
  if (const std::uint32_t places = offer ? offer->max_engines : 1; options.engines > places) {
    throw SettingError({"engines"},
                       fmt::format("the worker has places for {} of the engines; raise its max_engines", places));
  }
  remote.spec = session_spec(remote.given, offer);
  if (remote.spec.max_model_len < remote.spec.geometry.window) {
    throw SettingError({"max_model_len"},
                       "the canary needs a whole window; give a max_model_len of at least the window");
  }
  const std::uint64_t rounds = options.rounds.value_or(options.duration ? UINT64_MAX : HammerOptions::kDefaultRounds);
  Hammer hammer(remote, options);
  HammerReport report{.endpoint = hammer.engine().connect(), .seed = options.seed};
  std::string stage = "the baseline";
  Verdict if_corrupt = Verdict::bad_baseline;
  const auto fail = [&](Verdict verdict, const std::exception& error) {
    report.verdict = verdict;
    report.stage = stage;
    report.cause = error.what();
    report.actions.assign(hammer.engine().actions().begin(), hammer.engine().actions().end());
  };
  try {
    hammer.take_baseline();
    if_corrupt = Verdict::corrupt;
    ProgressLine progress;
    const Time end = options.duration ? Clock::now() + *options.duration : kNever;
    do {
      const Traffic traffic = cycle[report.rounds_checked % cycle.size()];
      stage = fmt::format("round {} ({})", report.rounds_checked + 1, kTrafficNames[static_cast<std::size_t>(traffic)]);
      progress.show("{}, {} drafts, {} outages", stage, hammer.engine().tally().drafts,
                    hammer.engine().tally().outages);
      hammer.engine().note(stage);
      hammer.run_round(report.rounds_checked + 1, traffic);
    } while (++report.rounds_checked < rounds && Clock::now() < end);
  } catch (const Corruption& error) {
    fail(if_corrupt, error);
  } catch (const std::runtime_error& error) {
    fail(Verdict::worker_lost, error);
  }
  report.tally = hammer.engine().tally();
  return report;
}

}  // namespace

HammerReport hammer(const Remote& remote, const HammerOptions& options) {
  std::vector<std::future<HammerReport>> running;
  for (std::uint32_t engine = 0; engine < options.engines; ++engine) {
    HammerOptions own = options;
    own.seed += engine;
    running.push_back(std::async(std::launch::async, hammer_as_one_engine, remote, own));
  }
  HammerReport total = running.front().get();
  for (auto& each : std::span(running).subspan(1)) {
    HammerReport report = each.get();
    if (total.verdict != HammerReport::Verdict::clean) break;
    if (report.verdict != HammerReport::Verdict::clean) return report;
    total.rounds_checked += report.rounds_checked;
    total.tally.drafts += report.tally.drafts;
    total.tally.drafts_hashed += report.tally.drafts_hashed;
    total.tally.outages += report.tally.outages;
  }
  return total;
}

}  // namespace dspark::tools
