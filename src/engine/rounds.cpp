#include "engine/rounds.hpp"

#include "protocol/window.hpp"

namespace dspark::engine {

using std::chrono::microseconds;

Rounds::Rounds(Client& client, const EngineOptions& options, const Users& users) : client_(&client), users_(users) {
  if (options.max_deadline) deadline_.emplace(*options.max_deadline);
  asks_.reserve(kMaxExtendedSlots);
  parts_.reserve(kMaxExtendedSlots);
  offers_.reserve(kMaxExtendedSlots);
  offered_parts_.reserve(kMaxExtendedSlots);
}

bool Rounds::prepare(bool in_the_way) {
  if (is_awaited_ || in_the_way) finish();
  if (is_in_flight_ && !take_if_ready()) return false;
  asks_.clear();
  parts_.clear();
  began_ = Clock::now();
  return true;
}

void Rounds::add(const Ask& ask, const Part& part) {
  asks_.push_back(ask);
  parts_.push_back(part);
}

void Rounds::begin(std::uint32_t unasked, std::uint32_t window) {
  if (asks_.empty()) return;
  if (deadline_) {
    client_->set_deadlines(std::chrono::ceil<microseconds>(deadline_->get()),
                           std::chrono::ceil<microseconds>(deadline_->longest()));
  }
  client_->submit(asks_, Clock::now() - began_);
  host_time_ = Clock::now() - began_;
  is_in_flight_ = true;
  is_awaited_ = std::ranges::any_of(parts_, [](const Part& part) { return part.use != Use::probe; });
  unasked_ = unasked;
  window_ = window;
  for (const Ask& ask : asks_) users_.windows.begin_flight(ask.slot);
  for (const Part& part : parts_) {
    if (part.pass.anchor) users_.proposals.expect(part.pass);
  }
}

bool Rounds::take_if_ready() {
  const Round* round = client_->poll();
  if (round == nullptr) return false;
  // The reply came at some time since the last look. Only the worker knows how long it took.
  const Duration at_most = Clock::now() - began_;
  const Duration told = host_time_ + microseconds{round->worker_us};
  take_reply(*round, round->worker_us == 0 ? at_most : std::min(at_most, told));
  return true;
}

void Rounds::finish() {
  if (!is_in_flight_) return;
  const Time waiting_since = Clock::now();
  if (!take_if_ready()) {
    const Round& round = client_->wait();
    take_reply(round, Clock::now() - began_);
  }
  const Duration waited = Clock::now() - waiting_since;
  EngineFigures& figures = users_.figures;
  ++figures.waits;
  figures.total_wait += waited;
  figures.longest_wait = std::max(figures.longest_wait, waited);
}

void Rounds::take_reply(const Round& round, Duration time) {
  is_in_flight_ = false;
  users_.windows.end_flights();
  offers_.clear();
  offered_parts_.clear();
  std::uint32_t decoding = unasked_;
  std::uint32_t excused = 0;
  bool was_skipped = false;
  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const auto& [pass, use, is_new] = parts_[i];
    const Drafts& drafts = round.drafts[i];
    ++users_.figures.outcomes.at(static_cast<std::size_t>(drafts.outcome));
    found_no_worker_ |= drafts.outcome == Outcome::disconnected || drafts.outcome == Outcome::disabled;
    was_skipped |= drafts.outcome == Outcome::breaker_open;
    if (!users_.proposals.is_expected(pass.request)) continue;
    const std::span<const float> chances = users_.proposals.keep(pass.request, drafts);
    ++decoding;
    excused += is_new && drafts.outcome == Outcome::deferred ? 1 : 0;
    if (drafts.outcome != Outcome::drafted) continue;
    users_.figures.short_windows += protocol::is_partial(drafts.window_rows, pass.kept.end, window_) ? 1 : 0;
    offers_.push_back({chances, use == Use::all});
    offered_parts_.push_back(i);
  }
  if (deadline_) offers_.empty() ? deadline_->forget() : deadline_->met(time);
  if (found_no_worker_) return;
  was_skipped ? users_.policy.round_skipped() : users_.policy.round_ended(offers_, decoding - excused, time);
  if (is_awaited_) offer_drafts(decoding);
}

void Rounds::offer_drafts(std::uint32_t requests) {
  for (std::size_t i = 0; i < offers_.size(); ++i) {
    if (parts_[offered_parts_[i]].use == Use::probe) offers_[i].chances = {};
  }
  const std::uint32_t width = users_.policy.choose(offers_, requests);
  for (std::size_t i = 0; i < offers_.size(); ++i) {
    users_.proposals.offer(parts_[offered_parts_[i]].pass.request, offers_[i].count, width);
  }
}

}  // namespace dspark::engine
