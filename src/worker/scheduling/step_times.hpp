#pragma once

#include "protocol/slow_round.hpp"
#include "worker/sessions/sessions.hpp"

namespace dspark::worker {

/// Where an answered step's time went. It formats as a line of the log, so one that is left out allocates nothing.
struct StepTimes {
  const EngineFigures* engine = nullptr;
  protocol::StepHead step;
  /// How much longer it took to come than the engine's quickest step.
  Duration link{};
  Duration queue{};
  Duration drafter{};
  bool met_stall = false;
  std::string_view verdict = {};
};

}  // namespace dspark::worker

template <>
struct fmt::formatter<dspark::worker::StepTimes> : fmt::formatter<fmt::string_view> {
  static auto format(const dspark::worker::StepTimes& times, fmt::format_context& context) {
    using dspark::protocol::ms_text;
    return fmt::format_to(context.out(), "{} {} {}: link {}, queue {}, drafter {}{}",
                          dspark::protocol::name_round(times.step, dspark::worker::quotable(times.engine->name())),
                          times.verdict, ms_text(times.link + times.queue + times.drafter), ms_text(times.link),
                          ms_text(times.queue), ms_text(times.drafter),
                          times.met_stall ? "; this worker was stopped meanwhile, or got no CPU" : "");
  }
};
