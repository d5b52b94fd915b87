#include "client/round_book.hpp"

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

RoundBook::RoundBook(const ClientOptions& options, Slots& slots)
    : geometry_(options.spec.geometry), step_flags_(step_flags(options)), slots_(&slots), reply_(geometry_) {
  lines_.reserve(geometry_.max_slots);
  drafts_.reserve(geometry_.max_slots);
}

void RoundBook::open(std::span<const Ask> asks) {
  lines_.clear();
  for (const Ask& ask : asks) {
    Slot& slot = (*slots_)[ask.slot];
    if (ask.anchor_token) slot.phase = Slot::Phase::decoding;
    const bool whole = !new_rows_suffice(slot, geometry_.window);
    lines_.push_back({ask, slot.generation, whole ? slot.held : unsent_rows(slot), whole});
  }
  drafts_.assign(asks.size(), {});
  round_ = {drafts_};
}

/// Those that have waited longest go first, so that none starves, and then the smallest, so that most are served.
void RoundBook::choose_lines(std::uint32_t row_limit) {
  std::array<Line*, kMaxSlots> order{};
  for (std::size_t i = 0; i < lines_.size(); ++i) order[i] = &lines_[i];
  const auto rank = [this](const Line* line) {
    return std::pair(~(*slots_)[line->ask.slot].rounds_deferred, line->rows.size());
  };
  const auto in_use = std::span(order).first(lines_.size());
  std::sort(in_use.begin(), in_use.end(), [&](const Line* a, const Line* b) { return rank(a) < rank(b); });
  for (Line* line : in_use) {
    line->sent = line->rows.size() <= row_limit;
    if (line->sent) row_limit -= line->rows.size();
    std::uint32_t& deferred = (*slots_)[line->ask.slot].rounds_deferred;
    deferred = line->sent ? 0 : deferred + 1;
  }
}

transport::Call RoundBook::make_step(std::uint32_t session, std::uint64_t seq, std::uint32_t row_limit) {
  choose_lines(row_limit);
  bulk_ = false;
  step_.head = {.step_id = step_.head.step_id + 1,
                .flags = step_flags_,
                .row_bytes = static_cast<std::uint32_t>(geometry_.row_bytes())};
  for (const Line& line : lines_) {
    if (line.sent) add_entry(line);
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

void RoundBook::add_entry(const Line& line) {
  const Ask& ask = line.ask;
  Slot& slot = (*slots_)[ask.slot];
  const bool resync = line.rows != unsent_rows(slot);
  const std::size_t index = step_.head.entry_count++;
  step_.entries[index] = {.slot = static_cast<std::uint8_t>(ask.slot),
                          .flags = static_cast<std::uint8_t>((line.whole ? protocol::kNewGeneration : 0) |
                                                             (ask.anchor_token ? protocol::kNeedDraft : 0) |
                                                             (resync ? protocol::kResync : 0)),
                          .verified = ask.verified,
                          .n_out = step_.sampled() ? std::uint8_t{0} : ask.wanted,
                          .generation = line.generation,
                          .first_pos = line.rows.begin,
                          .row_count = line.rows.size(),
                          .anchor_token = ask.anchor_token.value_or(0),
                          .anchor_pos = line.rows.end};
  step_.records[index] = {.seed = ask.seed, .mask = ask.sample ? 1U : 0U};
  step_.head.row_count += line.rows.size();
  pieces_[index] = slots_->rows(ask.slot, line.rows);
  bulk_ |= line.whole || !ask.anchor_token || line.rows.size() > geometry_.num_spec + 1;

  slot.in_flight = true;
  slot.unsent_from = slot.held.end;
  slot.mirrored = slot.held;
}

bool RoundBook::still_its_slot(const Line& line) const {
  const Slot& slot = (*slots_)[line.ask.slot];
  return slot.phase != Slot::Phase::free && slot.generation == line.generation;
}

RoundBook::Settled RoundBook::settle(Bytes body) {
  Settled settled{protocol::parse_step_reply(body, step_, geometry_, reply_)};
  std::size_t entry = 0;
  for (std::size_t i = 0; i < lines_.size() && settled.fault.empty(); ++i) {
    drafts_[i] = lines_[i].sent ? settle_entry(lines_[i], entry++, settled) : Drafts{Outcome::deferred};
  }
  round_.worker_us = settled.fault.empty() ? reply_.head.total_us : 0;
  return settled;
}

Drafts RoundBook::settle_entry(const Line& line, std::size_t entry, Settled& settled) {
  Slot& slot = (*slots_)[line.ask.slot];
  const protocol::EntryReply& answer = reply_.entries[entry];
  slot.in_flight = false;
  settled.stale_generation |= answer.status == EntryStatus::stale_generation;
  if (!still_its_slot(line)) return {Outcome::released};
  if (!protocol::is_usable(answer.status)) {
    slot.mirrored.reset();
    settled.any_failed = true;
    return {Outcome::worker_error};
  }
  if (answer.window_rows > slot.held.size()) settled.fault = "an entry reports rows that were never sent";
  if (answer.window_rows < slot.held.size()) slot.mirrored.reset();
  if (!line.ask.anchor_token) return {Outcome::stored, answer.window_rows};

  settled.any_drafted = true;
  const Results values = reply_.drafts_of(entry);
  const std::size_t count = line.ask.wanted == 0 ? geometry_.num_spec : line.ask.wanted;
  const std::size_t support_count = line.ask.sample ? count * kSupportSize : 0;
  return {Outcome::drafted,
          answer.window_rows,
          values.ids.first(count),
          values.confidences.first(count),
          values.margins.first(reply_.has_margins() ? count : 0),
          values.support.first(support_count),
          values.q.first(support_count)};
}

void RoundBook::abandon(Outcome outcome) {
  for (std::size_t i = 0; i < lines_.size(); ++i) {
    Slot& slot = (*slots_)[lines_[i].ask.slot];
    slot.in_flight = false;
    slot.mirrored.reset();
    drafts_[i] = {still_its_slot(lines_[i]) ? outcome : Outcome::released};
  }
}

}  // namespace dspark::client
