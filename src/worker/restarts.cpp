#include "worker/restarts.hpp"

#include "worker/sizes.hpp"

namespace dspark::worker {

bool Restarts::catch_up(Time now) {
  std::uint64_t incarnation = 0;
  drafter_->call(now, [&](Drafter& /*drafter*/) { incarnation = restartable_->incarnation(); });
  if (incarnation == incarnation_) return incarnation != 0;
  steps_->fail_all();
  const bool is_back = incarnation != 0 && drafter_->call(now, [&](Drafter& drafter) {
    const Spec spec = Sizes(drafter.spec(), sessions_->offer().max_engines).offered;
    if (spec.geometry != sessions_->offer().spec.geometry)
      throw std::runtime_error("it came back with another geometry");
    *projection_ = ServedProjection(drafter);
    sessions_->engines().forget_windows(spec, projection_->is_offered());
    drafter_->restarted();
  });
  if (!is_back) return false;
  incarnation_ = incarnation;
  for (Engine& engine : sessions_->engines()) {
    const auto& session = engine.machine.session();
    if (session && !drafter_->begin_session(session->settings, {}, now)) engine.machine.end_session();
  }
  return true;
}

}  // namespace dspark::worker
