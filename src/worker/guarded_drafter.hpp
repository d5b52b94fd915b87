#pragma once

#include "base/contain.hpp"
#include "protocol/slot_set.hpp"
#include "worker/health.hpp"

namespace dspark::worker {

/// What the drafter is told of a session.
struct SessionSettings {
  std::uint32_t max_model_len = 0;
  Mode mode = Mode::greedy;

  bool operator==(const SessionSettings&) const = default;
};

/// Every call to the drafter goes through here, so that the watchdog can time it and no exception gets further.
class GuardedDrafter {
 public:
  GuardedDrafter(Drafter& drafter, DrafterHealth& health)
      : drafter_(&drafter), health_(&health), last_accepted_(usual_settings(drafter.spec())) {}

  /// False if `use(drafter)` threw. So it is for those below.
  template <typename Use>
  bool call(Time now, Use use) {
    health_->call_began(now);
    const bool succeeded = contain(log_, "the drafter", [&] { use(*drafter_); });
    health_->call_ended();
    return succeeded;
  }

  bool reset(const protocol::SlotSet& slots, Time now) {
    return slots.empty() ||
           call(now, [&](Drafter& drafter) { slots.for_each([&](std::uint32_t slot) { drafter.reset(slot); }); });
  }

  bool begin_session(const SessionSettings& settings, Time now) {
    const bool told =
        call(now, [&](Drafter& drafter) { drafter.begin_session(settings.max_model_len, settings.mode); });
    settings_ = told ? settings : SessionSettings{};
    if (told) last_accepted_ = settings;
    return told;
  }

  /// Tells a drafter that refuses every session from one that refuses only some engine's settings.
  bool can_begin_a_session(Time now) { return begin_session(last_accepted_, now); }

  bool step(const Batch& batch, const SessionSettings& settings, Time now) {
    return batch.entries.empty() || ((settings == settings_ || begin_session(settings, now)) &&
                                     call(now, [&](Drafter& drafter) { drafter.step(batch); }));
  }

  /// After a failure.
  void check_health() {
    bool healthy = false;
    call(Clock::now(), [&](Drafter& drafter) { healthy = drafter.healthy(); });
    if (!healthy) health_->reported_unhealthy();
  }

 private:
  static SessionSettings usual_settings(const Spec& spec) {
    return {spec.max_model_len, spec.offers_greedy ? Mode::greedy : Mode::sampled};
  }

  Drafter* drafter_;
  DrafterHealth* health_;
  SessionSettings settings_;
  SessionSettings last_accepted_;
  log::Limited log_{log::Level::error};
};

}  // namespace dspark::worker
