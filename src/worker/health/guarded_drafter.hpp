#pragma once

#include "base/contain.hpp"
#include "protocol/slot_set.hpp"
#include "worker/health/health.hpp"
#include "worker/session_settings.hpp"

namespace dspark::worker {

/// Every call to the drafter goes through here, so that the watchdog can time it and no exception gets further.
/// Each method returns false if the drafter threw.
class GuardedDrafter {
 public:
  GuardedDrafter(Drafter& drafter, DrafterHealth& health)
      : drafter_(&drafter),
        health_(&health),
        reads_step_ids_(drafter.reads_step_ids()),
        last_accepted_(usual_settings(drafter.spec())) {}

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

  /// Resets the slots first.
  bool begin_session(const SessionSettings& settings, const protocol::SlotSet& slots, Time now) {
    if (reset(slots, now) && use_settings(settings, now)) {
      health_->session_begun();
      return true;
    }
    // Settings that it has taken before tell a drafter that refuses every session from one that refuses this engine's.
    if (health_->session_refused(now) && !use_settings(last_accepted_, Clock::now())) health_->takes_no_session();
    check_health();
    return false;
  }

  bool step(const Batch& batch, const SessionSettings& settings, Time now) {
    return batch.entries.empty() || ((settings == settings_ || use_settings(settings, now)) &&
                                     call(now, [&](Drafter& drafter) { drafter.step(batch); }));
  }

  /// After a failure.
  void check_health() {
    bool healthy = false;
    call(Clock::now(), [&](Drafter& drafter) { healthy = drafter.healthy(); });
    if (!healthy) health_->reported_unhealthy();
  }

  void restarted() {
    reads_step_ids_ = drafter_->reads_step_ids();
    health_->restarted();
  }
  [[nodiscard]] bool reads_step_ids() const { return reads_step_ids_; }

 private:
  bool use_settings(const SessionSettings& settings, Time now) {
    const bool told =
        call(now, [&](Drafter& drafter) { drafter.begin_session(settings.max_model_len, settings.mode); });
    settings_ = told ? settings : SessionSettings{};
    if (told) last_accepted_ = settings;
    return told;
  }

  static SessionSettings usual_settings(const Spec& spec) {
    return {spec.max_model_len, spec.offers_greedy ? Mode::greedy : Mode::sampled};
  }

  Drafter* drafter_;
  DrafterHealth* health_;
  bool reads_step_ids_;
  SessionSettings settings_;
  SessionSettings last_accepted_;
  log::Limited log_{log::Level::error};
};

}  // namespace dspark::worker
