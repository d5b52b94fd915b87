#include "client/slow_round.hpp"

#include "base/text.hpp"

namespace dspark::client {

std::string SlowRound::line(std::string_view engine) const {
  using protocol::ms_text;
  const std::string round = protocol::name_round(step, printable(engine, R"("\)"));
  if (!reply) {
    return fmt::format("{} was lost after {}: host {}, the rest without a reply; {}", round, ms_text(total),
                       ms_text(host), failure);
  }
  const Duration worker = std::chrono::microseconds{reply->total_us};
  const Duration drafter = std::min<Duration>(std::chrono::microseconds{reply->work_us}, worker);
  return fmt::format("{} was slow, {} with a deadline of {}: host {}, link {}, queue {}, drafter {}", round,
                     ms_text(total), ms_text(deadline), ms_text(host), ms_text(total - host - worker),
                     ms_text(worker - drafter), ms_text(drafter));
}

}  // namespace dspark::client
