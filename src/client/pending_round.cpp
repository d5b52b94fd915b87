#include "client/pending_round.hpp"

#include "protocol/slow_round.hpp"
#include "protocol/window.hpp"

namespace dspark::client {
namespace {

std::uint16_t step_flags(const ClientOptions& options) {
  if (options.mode == Mode::sampled) return protocol::kSampled;
  return options.want_margins ? protocol::kMargins : 0;
}

/// Whether adding the rows after `synced` leaves the worker with exactly the client's window.
bool can_continue(Range synced, Range held, std::uint32_t window) {
  return !synced.empty() && held.begin <= synced.end && std::max(synced.begin, held.end - window) == held.begin;
}

std::uint16_t saturated_ms(Duration span) {
  return static_cast<std::uint16_t>(std::clamp<std::int64_t>(whole_ms(span), 1, UINT16_MAX));
}

}  // namespace

PendingRound::PendingRound(const ClientOptions& options, Slots& slots)
    : geometry_(options.spec.geometry),
      step_flags_(step_flags(options)),
      slots_(&slots),
      prefix_(protocol::max_step_prefix_bytes(geometry_.max_slots)),
      pieces_(geometry_.max_slots),
      reply_(geometry_) {
  plans_.reserve(geometry_.max_slots);
  shares_.reserve(geometry_.max_slots);
  drafts_.reserve(geometry_.max_slots);
}

void PendingRound::open(std::span<const Ask> asks, std::uint32_t max_slots, std::uint32_t window) {
  geometry_.window = window;
  plans_.clear();
  for (const Ask& ask : asks) {
    Slot& slot = (*slots_)[ask.slot];
    if (ask.anchor_token) slot.phase = Slot::Phase::decoding;
    const Range held{std::max(slot.held.begin, slot.held.end - window), slot.held.end};
    const bool restarts = !can_continue(slot.synced, held, window);
    const Range missing = restarts ? held : Range{slot.synced.end, held.end};
    const bool decodes =
        ask.anchor_token && !restarts && slot.rounds_waiting == 0 && missing.size() <= geometry_.num_spec + 1;
    plans_.push_back({ask, slot.generation, missing, restarts, !held.empty() && ask.slot < max_slots, decodes});
  }
  drafts_.assign(asks.size(), {});
  round_ = {drafts_};
  is_settled_ = false;
}

bool PendingRound::has_rows() const { return std::ranges::any_of(plans_, &Plan::can_send); }

bool PendingRound::prompts_can_wait() const {
  return std::ranges::any_of(plans_, &Plan::decodes) &&
         std::ranges::none_of(plans_, [](const Plan& plan) { return plan.ask.awaited && !plan.decodes; });
}

transport::Call PendingRound::make_step(std::uint32_t session, std::uint64_t seq, const Limits& limits) {
  shares_.clear();
  for (Plan& plan : plans_) {
    plan.decodes &= plan.missing.size() <= limits.step_rows;
    shares_.push_back({plan.can_send ? plan.missing.size() : 0, plan.decodes, (*slots_)[plan.ask.slot].rounds_waiting});
  }
  share_rows(shares_, limits.step_rows, limits.catch_up);

  bulk_ = false;
  catch_up_rows_ = 0;
  step_.released = limits.may_release ? slots_->released() : protocol::SlotSet{};
  step_.head = {
      .step_id = step_.head.step_id + 1,
      .flags = static_cast<std::uint16_t>(step_flags_ | (step_.released.empty() ? 0 : protocol::kHasReleases)),
      .row_bytes = static_cast<std::uint32_t>(slots_->format().row_bytes())};
  for (std::size_t i = 0; i < plans_.size(); ++i) {
    if (!plans_[i].can_send) continue;
    std::uint32_t& rounds_waiting = (*slots_)[plans_[i].ask.slot].rounds_waiting;
    rounds_waiting = shares_[i].complete() ? 0 : rounds_waiting + 1;
    if (shares_[i].complete() || shares_[i].granted > 0) add_entry(plans_[i], shares_[i], session);
  }
  const std::size_t table_bytes =
      protocol::write_step_prefix(step_, MutableBytes(prefix_).subspan(sizeof(protocol::Header)));
  store(prefix_, 0,
        protocol::Header{
            .op = protocol::Op::step,
            .seq = seq,
            .session = session,
            .body_bytes = static_cast<std::uint32_t>(table_bytes) + step_.head.row_count * step_.head.row_bytes});
  return {static_cast<std::uint16_t>(protocol::Op::step), seq,
          Bytes(prefix_).first(sizeof(protocol::Header) + table_bytes), std::span(pieces_).first(step_.size())};
}

void PendingRound::set_deadlines(Time now, Duration deadline, Duration decode_deadline, bool follows_slow_round) {
  if (follows_slow_round) step_.head.flags |= protocol::kFollowsSlowRound;
  step_.head.sent_us = static_cast<std::uint32_t>(whole_us(now.time_since_epoch()));
  step_.head.deadline_ms = saturated_ms(deadline);
  step_.head.decode_deadline_ms = saturated_ms(decode_deadline);
  store(prefix_, sizeof(protocol::Header), step_.head);
}

void PendingRound::add_entry(Plan& plan, const RowShare& share, std::uint32_t session) {
  const Ask& ask = plan.ask;
  Slot& slot = (*slots_)[ask.slot];
  const Range rows = plan.sent.emplace(Range{plan.missing.begin, plan.missing.begin + share.granted});
  const bool drafts = ask.anchor_token && share.complete();
  const std::size_t index = step_.head.entry_count++;
  step_.entries[index] = {
      .slot = static_cast<std::uint8_t>(ask.slot),
      .flags = static_cast<std::uint8_t>((plan.restarts ? protocol::kNewGeneration : 0) |
                                         (drafts ? protocol::kNeedDraft : 0) | (ask.awaited ? protocol::kAwaited : 0) |
                                         (rows.begin < slot.sent_until ? protocol::kResync : 0)),
      // The worker reads the accepted drafts off the number of rows, so these must be one round's.
      .verified = share.decodes && rows.begin >= slot.sent_until ? ask.verified : std::uint8_t{0},
      .n_out = step_.sampled() ? std::uint8_t{0} : ask.wanted,
      .generation = plan.generation,
      .first_pos = rows.begin,
      .row_count = rows.size(),
      .anchor_token = ask.anchor_token.value_or(0),
      .anchor_pos = rows.end};
  // The session's id is random, and the rest differs between its requests.
  const auto random_seed = static_cast<std::int64_t>(std::uint64_t{session} << 32 | plan.generation << 8 | ask.slot);
  step_.records[index] = {.seed = ask.seed.value_or(random_seed), .mask = ask.sample ? 1U : 0U};
  step_.head.row_count += rows.size();
  pieces_[index] = slots_->rows(ask.slot, rows);
  bulk_ |= !share.decodes;
  if (!share.decodes) catch_up_rows_ += rows.size();

  slot.in_flight = true;
  slot.sent_until = std::max(slot.sent_until, rows.end);
  if (plan.restarts) slot.synced = {};
}

bool PendingRound::still_its_slot(const Plan& plan) const {
  const Slot& slot = (*slots_)[plan.ask.slot];
  return slot.phase != Slot::Phase::free && slot.generation == plan.generation;
}

PendingRound::Settled PendingRound::settle(Bytes body) {
  Settled settled{protocol::parse_step_reply(body, step_, geometry_, reply_)};
  std::size_t entry = 0;
  for (std::size_t i = 0; i < plans_.size() && settled.fault.empty(); ++i) {
    const Plan& plan = plans_[i];
    drafts_[i] = plan.sent ? settle_entry(plan, *plan.sent, entry++, settled)
                           : Drafts{still_its_slot(plan) ? Outcome::deferred : Outcome::released};
  }
  if (!settled.fault.empty()) return settled;
  step_.released.for_each([this](std::uint32_t slot) { slots_->released().erase(slot); });
  round_.worker_us = reply_.head.total_us;
  is_settled_ = true;
  return settled;
}

Drafts PendingRound::settle_entry(const Plan& plan, Range sent, std::size_t entry, Settled& settled) {
  Slot& slot = (*slots_)[plan.ask.slot];
  const protocol::EntryReply& answer = reply_.entries[entry];
  slots_->end_flight(plan.ask.slot);
  settled.stale_generation |= answer.status == EntryStatus::stale_generation;
  if (!still_its_slot(plan)) return {Outcome::released};
  if (answer.status == EntryStatus::deferred) {
    slot.synced = {protocol::with_rows(slot.synced, sent, geometry_.window).begin, sent.begin + answer.window_rows};
    // The worker leaves a few rows to be sent again even when it has room.
    const std::uint32_t refused = sent.size() - answer.window_rows;
    if (refused > 2 * (geometry_.num_spec + 1)) settled.catch_up_rows_refused += refused;
    settled.any_served = true;
    return {Outcome::deferred};
  }
  if (!protocol::is_usable(answer.status)) {
    slot.synced = {};
    settled.any_failed = true;
    return {Outcome::worker_error};
  }
  if (answer.window_rows > protocol::with_rows(slot.synced, sent, geometry_.window).size()) {
    settled.fault = "an entry reports rows that were never sent";
  }
  // If it has fewer than it should, `can_continue` will find that out.
  slot.synced = {sent.end - answer.window_rows, sent.end};
  settled.any_served = true;
  if (sent != plan.missing) return {Outcome::deferred};
  if (!plan.ask.anchor_token) return {Outcome::stored, answer.window_rows};

  settled.any_drafted = true;
  const Results values = reply_.drafts_of(entry);
  const std::size_t count = plan.ask.wanted == 0 ? geometry_.num_spec : plan.ask.wanted;
  const std::size_t support_count = plan.ask.sample ? count * kSupportSize : 0;
  return {Outcome::drafted,
          answer.window_rows,
          values.ids.first(count),
          values.confidences.first(count),
          values.margins.first(reply_.has_margins() ? count : 0),
          values.support.first(support_count),
          values.q.first(support_count)};
}

void PendingRound::abandon(Outcome outcome) {
  for (std::size_t i = 0; i < plans_.size(); ++i) {
    slots_->end_flight(plans_[i].ask.slot);
    drafts_[i] = {still_its_slot(plans_[i]) ? outcome : Outcome::released};
  }
}

void PendingRound::forget_synced() {
  for (const Plan& plan : plans_) {
    if (plan.sent) (*slots_)[plan.ask.slot].synced = {};
  }
}

}  // namespace dspark::client
