#include "client/pending_round.hpp"

#include "protocol/window.hpp"

namespace dspark::client {
namespace {

std::uint16_t step_flags(const ClientOptions& options) {
  if (options.mode == Mode::sampled) return protocol::kSampled;
  return options.want_margins ? protocol::kMargins : 0;
}

Range unsent_rows(const Slot& slot) { return {std::max(slot.unsent_from, slot.held.begin), slot.held.end}; }

/// Whether sending only the new rows leaves the worker with exactly the client's window.
bool new_rows_suffice(const Slot& slot, std::uint32_t window) {
  if (!slot.mirrored) return false;
  const Range rows = unsent_rows(slot);
  return slot.held == (rows.empty() ? protocol::rolled_back(*slot.mirrored, rows.end)
                                    : protocol::with_rows(*slot.mirrored, rows, window));
}

}  // namespace

PendingRound::PendingRound(const ClientOptions& options, Slots& slots)
    : geometry_(options.spec.geometry), step_flags_(step_flags(options)), slots_(&slots), reply_(geometry_) {
  plans_.reserve(geometry_.max_slots);
  drafts_.reserve(geometry_.max_slots);
}

void PendingRound::open(std::span<const Ask> asks) {
  plans_.clear();
  for (const Ask& ask : asks) {
    Slot& slot = (*slots_)[ask.slot];
    if (ask.anchor_token) slot.phase = Slot::Phase::decoding;
    const bool whole = !new_rows_suffice(slot, geometry_.window);
    plans_.push_back({ask, slot.generation, whole ? slot.held : unsent_rows(slot), whole});
  }
  drafts_.assign(asks.size(), {});
  round_ = {drafts_};
}

/// Those that have waited longest go first, so that none starves, and then the smallest, so that most are served.
void PendingRound::choose_plans(std::uint32_t row_limit) {
  std::array<Plan*, kMaxSlots> order{};
  for (std::size_t i = 0; i < plans_.size(); ++i) order[i] = &plans_[i];
  const auto rank = [this](const Plan* plan) {
    return std::pair(~(*slots_)[plan->ask.slot].rounds_deferred, plan->rows.size());
  };
  const auto in_use = std::span(order).first(plans_.size());
  std::sort(in_use.begin(), in_use.end(), [&](const Plan* a, const Plan* b) { return rank(a) < rank(b); });
  for (Plan* plan : in_use) {
    plan->sent = plan->rows.size() <= row_limit;
    if (plan->sent) row_limit -= plan->rows.size();
    std::uint32_t& deferred = (*slots_)[plan->ask.slot].rounds_deferred;
    deferred = plan->sent ? 0 : deferred + 1;
  }
}

transport::Call PendingRound::make_step(std::uint32_t session, std::uint64_t seq, std::uint32_t row_limit) {
  choose_plans(row_limit);
  bulk_ = false;
  step_.head = {.step_id = step_.head.step_id + 1,
                .flags = step_flags_,
                .row_bytes = static_cast<std::uint32_t>(geometry_.row_bytes())};
  for (const Plan& plan : plans_) {
    if (plan.sent) add_entry(plan);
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

void PendingRound::add_entry(const Plan& plan) {
  const Ask& ask = plan.ask;
  Slot& slot = (*slots_)[ask.slot];
  const bool resync = plan.rows != unsent_rows(slot);
  const std::size_t index = step_.head.entry_count++;
  step_.entries[index] = {.slot = static_cast<std::uint8_t>(ask.slot),
                          .flags = static_cast<std::uint8_t>((plan.whole ? protocol::kNewGeneration : 0) |
                                                             (ask.anchor_token ? protocol::kNeedDraft : 0) |
                                                             (resync ? protocol::kResync : 0)),
                          .verified = ask.verified,
                          .n_out = step_.sampled() ? std::uint8_t{0} : ask.wanted,
                          .generation = plan.generation,
                          .first_pos = plan.rows.begin,
                          .row_count = plan.rows.size(),
                          .anchor_token = ask.anchor_token.value_or(0),
                          .anchor_pos = plan.rows.end};
  step_.records[index] = {.seed = ask.seed, .mask = ask.sample ? 1U : 0U};
  step_.head.row_count += plan.rows.size();
  pieces_[index] = slots_->rows(ask.slot, plan.rows);
  bulk_ |= plan.whole || !ask.anchor_token || plan.rows.size() > geometry_.num_spec + 1;

  slot.in_flight = true;
  slot.unsent_from = slot.held.end;
  slot.mirrored = slot.held;
}

bool PendingRound::still_its_slot(const Plan& plan) const {
  const Slot& slot = (*slots_)[plan.ask.slot];
  return slot.phase != Slot::Phase::free && slot.generation == plan.generation;
}

PendingRound::Settled PendingRound::settle(Bytes body) {
  Settled settled{protocol::parse_step_reply(body, step_, geometry_, reply_)};
  std::size_t entry = 0;
  for (std::size_t i = 0; i < plans_.size() && settled.fault.empty(); ++i) {
    drafts_[i] = plans_[i].sent ? settle_entry(plans_[i], entry++, settled) : Drafts{Outcome::deferred};
  }
  round_.worker_us = settled.fault.empty() ? reply_.head.total_us : 0;
  return settled;
}

Drafts PendingRound::settle_entry(const Plan& plan, std::size_t entry, Settled& settled) {
  Slot& slot = (*slots_)[plan.ask.slot];
  const protocol::EntryReply& answer = reply_.entries[entry];
  slot.in_flight = false;
  settled.stale_generation |= answer.status == EntryStatus::stale_generation;
  if (!still_its_slot(plan)) return {Outcome::released};
  if (!protocol::is_usable(answer.status)) {
    slot.mirrored.reset();
    settled.any_failed = true;
    return {Outcome::worker_error};
  }
  if (answer.window_rows > slot.held.size()) settled.fault = "an entry reports rows that were never sent";
  if (answer.window_rows < slot.held.size()) slot.mirrored.reset();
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
    Slot& slot = (*slots_)[plans_[i].ask.slot];
    slot.in_flight = false;
    slot.mirrored.reset();
    drafts_[i] = {still_its_slot(plans_[i]) ? outcome : Outcome::released};
  }
}

}  // namespace dspark::client
