// An engine's state is one session and, per slot, a generation and a range of positions. No connection owns any of it:
// the session id and a rising seq decide who may speak. A frame is checked whole before any slot changes, and then
// each entry stands or falls alone. Nothing here is precious, because the client can replay any window; so whenever
// it is unsure what the drafter holds, the worker empties the range and says so.
#include "worker/sessions/state_machine.hpp"

#include "protocol/sampling.hpp"
#include "protocol/window.hpp"

namespace dspark::worker {

using protocol::Op;

StateMachine::StateMachine(protocol::Offer offer, std::string_view name, Counters& counters)
    : offer_(std::move(offer)), geometry_(offer_.spec.geometry), name_(name), counters_(&counters), reply_(geometry_) {
  assign_slots(protocol::SlotSet::first(geometry_.max_slots));
}

void StateMachine::assign_slots(const protocol::SlotSet& slots) {
  assigned_ = slots;
  assigned_count_ = 0;
  slots.for_each([this](std::uint32_t slot) { drafter_slot_[assigned_count_++] = static_cast<std::uint8_t>(slot); });
}

StateMachine::Begun StateMachine::begin(const std::optional<protocol::Message>& message, MutableBytes reply,
                                        bool drafter_restarting) {
  Begun begun;
  if (message) {
    request_ = begun.request = message->header;
    begun.status = route(message->body, drafter_restarting, begun);
  } else {
    begun.status = FrameStatus::malformed;
  }
  if (begun.status != FrameStatus::ok) count_refusal(begun.request.op, begun.status);
  if (begun.next == Next::draft) return begun;

  const bool describes_worker =
      message && begun.request.op == Op::hello && begun.status <= FrameStatus::config_mismatch;
  const std::size_t body_bytes =
      describes_worker ? write_hello_reply(message->body, begun.status, reply.subspan(sizeof(protocol::Header))) : 0;
  begun.reply_bytes = seal_reply(begun.request, begun.status, body_bytes, reply);
  return begun;
}

std::size_t StateMachine::write_hello_reply(Bytes request_body, FrameStatus status, MutableBytes body) const {
  store(body, 0, hello_reply(protocol::read_hello(request_body)));
  if (status != FrameStatus::ok || !session_ || session_->extensions == 0) return sizeof(protocol::HelloReply);
  store(body, sizeof(protocol::HelloReply), protocol::ExtensionsReply{session_->extensions, windows_kept_ ? 1U : 0U});
  return sizeof(protocol::HelloReply) + sizeof(protocol::ExtensionsReply);
}

FrameStatus StateMachine::route(Bytes body, bool drafter_restarting, Begun& begun) {
  const Op op = request_.op;
  if (op == Op::spec) begun.next = Next::render;
  if (op == Op::ping || op == Op::spec) return FrameStatus::ok;
  if (drafter_restarting && needs_drafter(op)) return FrameStatus::internal;
  if (op == Op::hello) return greet(body, begun);
  if (op == Op::projection && offer_.offers_projection) {
    if (body.size() != sizeof(protocol::ProjectionRequest)) return FrameStatus::malformed;
    begun.next = Next::render;
    return FrameStatus::ok;
  }
  if (op != Op::step && op != Op::reset && op != Op::stats && op != Op::goodbye) return FrameStatus::unsupported_op;
  if (!session_ || session_->id != request_.session) return FrameStatus::no_session;
  if (request_.seq <= session_->last_seq) return FrameStatus::stale_seq;
  session_->last_seq = request_.seq;
  begun.in_session = true;

  if (op == Op::step) return begin_step(body, begun);
  if (op == Op::reset) return reset(body, begun);
  begun.next = op == Op::stats ? Next::render : Next::end_session;
  return FrameStatus::ok;
}

FrameStatus StateMachine::greet(Bytes body, Begun& begun) {
  if (const FrameStatus status = protocol::judge_hello(body, offer_); status != FrameStatus::ok) return status;
  if (request_.session == 0) return FrameStatus::malformed;
  const bool same_session = session_ && session_->id == request_.session;
  if (same_session && request_.seq <= session_->last_seq) return FrameStatus::stale_seq;
  (same_session ? counters_->rehellos : counters_->new_sessions).add();

  const auto hello = load<protocol::Hello>(body);
  const bool keeps_slots = same_session && hello.window == geometry_.window;
  if (!keeps_slots) {
    slots_.fill({});
    begun.reset_slots = assigned_;
  }
  windows_kept_ = keeps_slots && !session_->lost_windows;
  geometry_.window = hello.window;
  geometry_.max_slots = std::min(offer_.max_slots(hello.extensions), assigned_count_);
  session_ = {request_.session,
              request_.seq,
              {hello.max_model_len, Mode{hello.sample_mode}},
              hello.extensions & protocol::kAllExtensions,
              protocol::row_format_for(hello, geometry_, offer_.offers_projection)};
  begun.in_session = true;
  begun.next = Next::begin_session;
  return FrameStatus::ok;
}

FrameStatus StateMachine::reset(Bytes body, Begun& begun) {
  if (body.size() != sizeof(std::uint32_t)) return FrameStatus::malformed;
  protocol::SlotSet{{load<std::uint32_t>(body)}}.for_each([&](std::uint32_t slot) {
    if (slot >= geometry_.max_slots) return;
    slots_[slot] = {};
    begun.reset_slots.insert(drafter_slot_[slot]);
  });
  counters_->resets.add();
  return FrameStatus::ok;
}

FrameStatus StateMachine::begin_step(Bytes body, Begun& begun) {
  counters_->step_frames.add();
  const bool sampled = session_->settings.mode == Mode::sampled;
  const FrameStatus status = protocol::parse_step(
      body, geometry_,
      {sampled, session_->has(protocol::kReleases), session_->format.row_bytes(), !session_->has(protocol::kDeadlines)},
      step_);
  if (status != FrameStatus::ok) return status;
  counters_->steps.add();
  counters_->rows.add(step_.head.row_count);

  step_.released.for_each([&](std::uint32_t slot) {
    if (slot >= geometry_.max_slots) return;
    slots_[slot].range = {};
    begun.reset_slots.insert(drafter_slot_[slot]);
  });

  const bool margins = (step_.head.flags & protocol::kMargins) != 0 && offer_.spec.offers_margins;
  reply_.head = {.step_id = step_.head.step_id,
                 .entry_count = step_.head.entry_count,
                 .num_spec = static_cast<std::uint16_t>(geometry_.num_spec),
                 .flags = (margins ? protocol::kMargins : 0U) | (sampled ? protocol::kSampled : 0U)};
  protocol::clear(reply_.drafts.view(0, step_.size(), sampled));
  // Drafters mix the step id into their draws, so they are given none where a draw must not depend on it.
  const std::uint64_t step_id = sampled && session_->has(protocol::kSeededDraws) ? 0 : step_.head.step_id;
  batch_ = {.step_id = step_id, .want_margins = margins, .rows = step_.rows, .format = session_->format};
  awaited_ = {};
  verdicts_ = {};
  std::uint32_t first_row = 0;
  for (std::size_t i = 0; i < step_.size(); ++i) {
    const protocol::StepEntry& entry = step_.entries[i];
    reply_.entries[i] = {.status = apply(entry, begun.reset_slots), .generation = entry.generation};
    reply_.masks[i] = 0;
    if (reply_.entries[i].status == EntryStatus::ok) {
      add_to_batch(i, first_row);
    } else {
      (reply_.entries[i].status == EntryStatus::bad_entry ? counters_->bad_entries : counters_->stale_generation).add();
    }
    first_row += entry.row_count;
  }
  batch_.results = reply_.drafts.view(0, batch_.entries.size(), sampled);
  begun.next = Next::draft;
  return FrameStatus::ok;
}

[[gnu::always_inline]] inline EntryStatus StateMachine::apply(const protocol::StepEntry& entry,
                                                              protocol::SlotSet& reset_slots) {
  Slot& slot = slots_[entry.slot];
  if (slot.generation && protocol::is_newer(*slot.generation, entry.generation)) return EntryStatus::stale_generation;

  const bool valid =
      entry.row_count <= geometry_.window && entry.anchor_pos >= 0 &&
      entry.anchor_pos <= session_->settings.max_model_len &&
      (entry.row_count == 0 || (entry.first_pos >= 0 && entry.first_pos == entry.anchor_pos - entry.row_count)) &&
      ((entry.flags & protocol::kNeedDraft) == 0 ||
       static_cast<std::uint32_t>(entry.anchor_token) < geometry_.vocab_size);
  if (!valid) return EntryStatus::bad_entry;

  if (slot.generation != entry.generation || (entry.flags & protocol::kNewGeneration) != 0) {
    slot = {entry.generation, {}};
    reset_slots.insert(drafter_slot_[entry.slot]);
  } else if (entry.verified > 0 && entry.row_count > 0 && entry.row_count - 1 <= entry.verified) {
    counters_->verified.add(entry.verified);
    counters_->accepted.add(entry.row_count - 1);
    ++verdicts_.verified_rounds;
    verdicts_.accepted_drafts += entry.row_count - 1;
  }

  const auto range = entry.row_count > 0
                         ? protocol::with_rows(slot.range, {entry.first_pos, entry.anchor_pos}, geometry_.window)
                         : protocol::rolled_back(slot.range, entry.anchor_pos);
  slot.range = range.value_or(Range{});
  return range ? EntryStatus::ok : EntryStatus::bad_entry;
}

[[gnu::always_inline]] inline void StateMachine::add_to_batch(std::size_t index, std::uint32_t first_row) {
  const protocol::StepEntry& entry = step_.entries[index];
  const std::size_t place = batch_.entries.size();
  Entry& added = batch_entries_[place] = {.range = slots_[entry.slot].range,
                                          .first_pos = entry.anchor_pos - entry.row_count,
                                          .anchor_pos = entry.anchor_pos,
                                          .slot = drafter_slot_[entry.slot],
                                          .first_row = first_row,
                                          .row_count = entry.row_count,
                                          .wanted = entry.drafts_wanted(geometry_.num_spec),
                                          .anchor_token = entry.anchor_token,
                                          .step_id = batch_.step_id};
  if (step_.sampled() && added.wanted > 0) {
    const protocol::SampleRecord& record = step_.records[index];
    added.sample = record.mask;
    added.sampling_key = session_->has(protocol::kSeededDraws)
                             ? protocol::sampling_key(0, 0, 0, record.seed)
                             : protocol::sampling_key(request_.session, entry.slot, entry.generation, record.seed);
  }
  if ((entry.flags & protocol::kAwaited) != 0) awaited_.insert(static_cast<std::uint32_t>(place));
  step_index_[place] = static_cast<std::uint8_t>(index);
  batch_.entries = std::span(batch_entries_).first(place + 1);
}

StateMachine::Finished StateMachine::finish(bool drafter_failed, const protocol::SlotSet& deferred, Timing timing,
                                            MutableBytes reply) {
  Finished finished;
  if (batch_.entries.size() < step_.size()) spread_results();
  for (std::uint32_t i = 0; i < batch_.entries.size(); ++i) {
    deferred.contains(i) && !drafter_failed ? defer_entry(i) : settle_entry(i, drafter_failed, finished);
  }
  if (finished.failed_entries > 0) counters_->internal_errors.add();

  reply_.head.work_us = timing.work_us;
  reply_.head.total_us = timing.total_us;
  const std::size_t body_bytes = protocol::write_step_reply(reply_, reply.subspan(sizeof(protocol::Header)));
  finished.reply_bytes = seal_reply(request_, FrameStatus::ok, body_bytes, reply);
  return finished;
}

/// The drafter wrote its results densely. Moves them to their entries' places, from the back so that none is lost.
void StateMachine::spread_results() {
  for (std::size_t i = batch_.entries.size(); i-- > 0 && step_index_[i] != i;) {
    protocol::copy(reply_.drafts_of(i), reply_.drafts_of(step_index_[i]));
    protocol::clear(reply_.drafts_of(i));
  }
}

void StateMachine::defer_entry(std::size_t batch_index) {
  const Entry& untaken = batch_entries_[batch_index];
  const std::size_t index = step_index_[batch_index];
  protocol::clear(reply_.drafts_of(index));
  reply_.entries[index].status = EntryStatus::deferred;
  reply_.entries[index].window_rows = static_cast<std::uint16_t>(step_.entries[index].row_count - untaken.row_count);
  slots_[step_.entries[index].slot].range.end = untaken.first_pos;
}

[[gnu::always_inline]] inline void StateMachine::settle_entry(std::size_t batch_index, bool drafter_failed,
                                                              Finished& finished) {
  const Entry& entry = batch_entries_[batch_index];
  const std::size_t index = step_index_[batch_index];
  const Results drafts = reply_.drafts_of(index);
  const protocol::Wanted wanted{entry.wanted, batch_.want_margins, entry.sample != 0};
  protocol::EntryReply& answer = reply_.entries[index];

  const std::string_view fault = drafter_failed || drafts.failed[0] != 0
                                     ? "the drafter failed it"
                                     : protocol::find_fault(drafts, wanted, geometry_.vocab_size);
  if (!fault.empty()) {
    protocol::clear(reply_.drafts_of(index));
    answer.status = EntryStatus::internal;
    slots_[step_.entries[index].slot].range = {};
    finished.reset_slots.insert(entry.slot);
    ++finished.failed_entries;
    finished.fault = fault;
    counters_->failed_entries.add();
    return;
  }
  ++finished.served_entries;
  protocol::clear_unwanted(drafts, wanted);
  answer.window_rows = static_cast<std::uint16_t>(entry.range.size());
  reply_.masks[index] = entry.sample;
  if (entry.wanted == 0) return;
  counters_->drafted_requests.add();
  counters_->n_out[entry.wanted].add();
  if (protocol::is_partial(entry.range.size(), entry.anchor_pos, geometry_.window)) {
    answer.status = EntryStatus::partial_window;
    counters_->partial_windows.add();
  }
}

void StateMachine::forget_windows(const Spec& spec, bool offers_projection) {
  for (Slot& slot : slots_) slot.range = {};
  // An operator may give new weights the old identity, so a client with projected rows must always look again.
  const bool session_stands =
      session_ && session_->format.states == RowFormat::States::taps && spec.identity == offer_.spec.identity &&
      spec.markov_identity == offer_.spec.markov_identity && spec.max_model_len >= session_->settings.max_model_len &&
      (session_->settings.mode == Mode::sampled ? spec.offers_sampling : spec.offers_greedy);
  if (!session_stands) end_session();
  if (session_) session_->lost_windows = true;
  offer_.spec = spec;
  offer_.offers_projection = offers_projection;
}

void StateMachine::count_refusal(Op op, FrameStatus status) {
  switch (status) {
    case FrameStatus::identity_mismatch:
      return counters_->identity_mismatch.add();
    case FrameStatus::bad_version:
    case FrameStatus::config_mismatch:
      return counters_->config_mismatch.add();
    case FrameStatus::no_session:
      return counters_->no_session.add();
    case FrameStatus::stale_seq:
      return counters_->stale_seq.add();
    case FrameStatus::malformed:
      return (op == Op::step ? counters_->malformed_steps : counters_->malformed_frames).add();
    case FrameStatus::capacity:
      return counters_->capacity_steps.add();
    case FrameStatus::internal:
      return counters_->internal_errors.add();
    case FrameStatus::ok:
    case FrameStatus::unsupported_op:
      return;
  }
}

}  // namespace dspark::worker
