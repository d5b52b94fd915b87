#include "tools/traffic.hpp"

#include <algorithm>

namespace dspark::tools {

ServingTraffic::ServingTraffic(const TrafficShape& shape, const Geometry& geometry, std::uint64_t seed)
    : shape_(shape), window_(geometry.window), random_(seed), requests_(geometry.max_slots) {
  constexpr std::uint32_t kUsualTokensARound = 4;
  for (Request& request : requests_) request.first_step = between(0, shape.answer_tokens / kUsualTokensARound);
  std::ranges::sort(requests_, {}, &Request::first_step);
  requests_.front().first_step = 0;
}

/// The standard distributions differ between libraries, and a seed must not.
std::uint32_t ServingTraffic::between(std::uint32_t lowest, std::uint32_t highest) {
  return lowest + static_cast<std::uint32_t>(random_() % (highest - lowest + 1));
}

void ServingTraffic::replace(Request& request) {
  if (request.first_rounds) tally_.first_draft_rounds.push_back(*request.first_rounds + 1);
  const std::uint32_t prompt = between(shape_.shortest_prompt, shape_.longest_prompt);
  const std::uint32_t answer = between(shape_.answer_tokens / 2, shape_.answer_tokens + shape_.answer_tokens / 2);
  request = {.last = prompt + answer, .new_rows = prompt, .first_rounds = 0};
}

void ServingTraffic::take_round(const Round& round, Duration waited) {
  constexpr std::uint32_t kOdds = 1'000'000;
  tally_.waits.push_back(waited);
  for (std::size_t i = 0; i < asks_.size(); ++i) {
    Request& request = requests_[asks_[i].slot];
    request.verified = static_cast<std::uint8_t>(round.drafts[i].ids.size());
    request.new_rows = 1;
    while (request.new_rows <= request.verified && between(0, kOdds - 1) < shape_.acceptance * kOdds)
      ++request.new_rows;
    ++tally_.asks;
    tally_.tokens += request.new_rows;
    if (request.first_rounds) ++*request.first_rounds;
    if (round.drafts[i].outcome != Outcome::drafted) continue;
    ++tally_.drafted;
    if (const auto rounds = std::exchange(request.first_rounds, {})) tally_.first_draft_rounds.push_back(*rounds);
  }
}

}  // namespace dspark::tools
