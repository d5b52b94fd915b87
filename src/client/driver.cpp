#include "client/driver.hpp"

#include <thread>

#include "client/messages.hpp"
#include "dspark/error.hpp"

namespace dspark::client {
namespace {

using transport::Progress;

/// Literals, because a round that fails allocates no more than one that succeeds.
std::string_view describe_refusal(FrameStatus status) {
  switch (status) {
    case FrameStatus::no_session:
      return "the worker has ended the session; has it new weights, or a second client?";
    case FrameStatus::stale_seq:
      return "the worker has seen a later request of this session";
    case FrameStatus::malformed:
      return "the worker found a request malformed";
    case FrameStatus::capacity:
      return "a request was over the worker's limits";
    case FrameStatus::internal:
      return "the worker's drafter is restarting";
    default:
      return "the worker refused a request";
  }
}

}  // namespace

Driver::Driver(const ClientOptions& options, Slots& slots, Background& background)
    : mode_(options.mode),
      geometry_(options.spec.geometry),
      spin_(options.spin),
      connect_timeout_(options.connect_timeout),
      is_interrupted_(options.is_interrupted),
      slots_(&slots),
      background_(&background),
      pending_(options, slots) {
  set_deadlines(options.deadline, options.bulk_deadline);
}

Driver::~Driver() {
  const bool between_rounds = state_ == State::idle || state_ == State::finished;
  if (!session_.link) session_ = background_->take_session();
  if (!session_.link) return;
  // So that the next engine need not wait to see whether this one comes back.
  constexpr Duration kGoodbyeTimeout = std::chrono::milliseconds{100};
  is_interrupted_ = {};
  if (between_rounds && !session_.late_reply_due && session_.has(protocol::kGoodbye))
    call(protocol::Op::goodbye, kGoodbyeTimeout);
  // The background thread may be in the middle of a send, so the link goes to it to be destroyed.
  session_.link->kill();
  background_->withdraw_send();
  background_->close(std::move(session_));
}

void Driver::set_deadlines(Duration deadline, Duration bulk_deadline) {
  deadline_ = deadline;
  bulk_deadline_ = std::max(deadline, bulk_deadline);
}

void Driver::require_round(bool wanted) const {
  if ((state_ != State::idle) == wanted) return;
  throw UsageError(wanted ? "there is no round to collect; submit one first"
                          : "a round is in flight; collect it with poll or wait first");
}

void Driver::take_session() {
  if (session_.link) return;
  session_ = background_->take_session();
  if (std::exchange(has_parked_, false) && session_.is_new) last_failure_ = kWorkerClosedLink;
  if (!session_.link || !std::exchange(session_.is_new, false)) return;
  if (!session_.windows_kept.value_or(false)) slots_->forget_synced();
  recovery_.link_made(std::exchange(session_.worker_may_have_changed, false), session_.windows_kept);
  identities_ = {session_.identity, session_.markov_identity};
  reconnect_if_projection_is_wanted();
}

void Driver::park_session() {
  if (!session_.link) return;
  session_.prefers_projection = prefers_projection_;
  background_->park(std::move(session_));
  has_parked_ = true;
}

bool Driver::take_live_session(Time now) {
  take_session();
  const std::string_view trouble = session_.link ? session_.find_trouble(now) : "";
  // After a late reply that never came, the last failure still names the deadline to raise.
  if (!trouble.empty()) trouble == kWorkerClosedLink ? drop_link(trouble, true) : drop_link(last_failure_);
  return session_.link != nullptr;
}

void Driver::reconnect_if_projection_is_wanted() {
  if (!prefers_projection_ || !session_.link || session_.projection || !session_.worker_offers_projection) return;
  const std::string_view last_failure = last_failure_;
  drop_link("the worker offers projected rows");
  last_failure_ = last_failure;
}

bool Driver::prefer_projection() {
  require_round(false);
  const bool was_connected = take_live_session(Clock::now());
  prefers_projection_ = true;
  reconnect_if_projection_is_wanted();
  const bool reconnects = was_connected && !session_.link;
  park_session();
  return reconnects;
}

const std::shared_ptr<const FetchedProjection>& Driver::follow_projection() {
  if (!prefers_projection_ || state_ != State::idle) return projection_;
  take_session();
  if (session_.link && session_.projection != projection_) {
    slots_->drop_windows(session_.format);
    projection_ = session_.projection;
  }
  park_session();
  return projection_;
}

void Driver::await_late_reply(Time deadline) {
  if (state_ != State::idle) return;
  take_session();
  if (session_.link && session_.late_reply_due) {
    session_.link->finish_receiving({std::min(deadline, *session_.late_reply_due)});
    take_live_session(Clock::now());
  }
  park_session();
}

bool Driver::refresh_link(Time now) {
  if (state_ != State::idle && state_ != State::finished) return true;
  const bool connected = take_live_session(now);
  park_session();
  return connected;
}

void Driver::begin(std::span<const Ask> asks, Time now, bool hand_off, Duration host_time) {
  require_round(false);
  slots_->check(asks, mode_);
  take_session();
  const bool is_allowed = recovery_.allows_round();
  // Nothing else would notice a worker that restarts while no round is sent.
  if (!is_allowed || session_.late_reply_due) take_live_session(now);
  pending_.open(asks, session_.max_slots, session_.link ? session_.window : geometry_.window);
  state_ = State::finished;
  if (!is_allowed || (session_.link && session_.late_reply_due)) {
    if (session_.link && session_.pooled && recovery_.take_opening())
      move_on("the worker is too slow, or keeps failing");
    return pending_.abandon(background_->is_disabled() ? Outcome::disabled : Outcome::breaker_open);
  }
  if (!session_.link) return pending_.abandon(background_->is_disabled() ? Outcome::disabled : Outcome::disconnected);

  if (session_.projection != projection_) {
    last_failure_ = "the worker has another projection; ask the client for it before rows are appended";
    return pending_.abandon(Outcome::disconnected);
  }
  if (!pending_.has_rows()) return pending_.abandon(Outcome::deferred);
  host_time_ = host_time;
  send_step(now, hand_off);
}

void Driver::send_step(Time now, bool hand_off) {
  const bool has_deadlines = session_.has(protocol::kDeadlines);
  // Such a worker drafts before it stores, so only the time that prompts take on the link delays the drafts.
  catch_up_time_ = has_deadlines && pending_.prompts_can_wait() ? deadline_ / 2 : bulk_deadline_;
  const transport::Call call =
      pending_.make_step(session_.id, ++session_.last_seq,
                         {session_.row_limit, pacer_.budget(catch_up_time_), session_.has(protocol::kReleases)});
  if (has_deadlines) pending_.set_deadlines(now, pacer_.room(round_deadline()), deadline_, was_slow_);
  const bool on_its_way = session_.link->begin(call);
  unanswered_at_ = began_ = now;
  unsent_time_ = {};
  was_slow_ = false;
  due_ = now + round_deadline();
  state_ = on_its_way || hand_off ? State::in_flight : State::to_send;
  if (!on_its_way && hand_off) background_->send(*session_.link, due_);
}

const Round* Driver::poll(Time now) {
  require_round(true);
  if (state_ == State::finished) return &collect();
  // The link is asked before the clock: a reply that came while the caller was busy is as good as any.
  Progress progress = state_ == State::replied ? Progress::done : session_.link->receive_some();
  if (progress == Progress::done) state_ = State::replied;
  if (progress == Progress::done && background_->is_sending()) progress = Progress::pending;
  if (progress == Progress::pending) unanswered_at_ = now;
  if (progress == Progress::pending && now < due_) return nullptr;
  conclude(progress, now);
  return &collect();
}

const Round& Driver::wait() {
  require_round(true);
  if (state_ == State::finished) return collect();
  const Time waiting_since = Clock::now();
  const bool to_send = state_ == State::to_send || background_->withdraw_send();
  if (to_send) unsent_time_ = waiting_since - began_;
  std::optional<Progress> progress = to_send ? keep_at(&transport::Link::finish_sending, due_) : Progress::done;
  if (to_send) state_ = progress == Progress::done ? State::in_flight : State::to_send;
  if (progress == Progress::done && state_ != State::replied) {
    const Time sent = to_send ? Clock::now() : waiting_since;
    progress = keep_at(&transport::Link::finish_receiving, due_);
    spin_.waited(Clock::now() - sent);
  }
  // A reply can overtake the background thread's last few instructions.
  while (progress == Progress::done && background_->is_sending()) {
    if (Clock::now() >= due_) progress = Progress::pending;
    std::this_thread::yield();
  }
  if (progress) {
    // Reading a reply that is already there takes less than this.
    constexpr Duration kRealWait = std::chrono::milliseconds{1};
    const Time now = Clock::now();
    if (now - waiting_since > kRealWait) unanswered_at_ = now;
    conclude(*progress, now);
  } else {
    drop_link("the caller gave up a round");
    pending_.abandon(Outcome::disconnected);
  }
  return collect();
}

std::optional<Progress> Driver::keep_at(Finish finish, Time due) {
  constexpr Duration kInterruptInterval = std::chrono::milliseconds{100};
  const Time spin_until = Clock::now() + spin_.next();
  for (;;) {
    const Time until = is_interrupted_ ? std::min(due, Clock::now() + kInterruptInterval) : due;
    const Progress progress = std::invoke(finish, *session_.link, transport::Deadline{until}, spin_until);
    if (progress != Progress::pending || until == due) return progress;
    if (is_interrupted_()) return {};
  }
}

const Round& Driver::collect() {
  state_ = State::idle;
  park_session();
  return pending_.round();
}

void Driver::conclude(Progress progress, Time now) {
  if (progress == Progress::done) {
    read_reply(now - began_);
  } else if (progress == Progress::pending) {
    miss_deadline(now);
  } else {
    drop_link(session_.link->failure(), true);
    pending_.abandon(Outcome::disconnected);
    recovery_.round_failed();
  }
  report_if_slow(now);
}

void Driver::report_if_slow(Time now) {
  const std::optional<protocol::StepReplyHead> reply = pending_.reply_head();
  const Duration took =
      reply ? std::max(unanswered_at_ - began_, unsent_time_ + std::chrono::microseconds{reply->total_us})
            : now - began_;
  was_slow_ = !reply || protocol::is_slow(host_time_ + took, due_ - began_);
  if (!was_slow_) return;
  background_->report(
      {pending_.step_head(), due_ - began_, host_time_ + took, host_time_ + unsent_time_, reply, last_failure_});
}

void Driver::miss_deadline(Time now) {
  using Missed = Recovery::Missed;
  const Duration deadline = due_ - began_;
  const std::uint32_t rows = pending_.catch_up_rows();
  last_failure_ = deadline > deadline_
                      ? "a round missed its deadline while it caught up; if that goes on, raise bulk_deadline"
                      : "a round missed its deadline; if that goes on, raise deadline";
  // A client with other workers to go to waits less long to find out whether this one is dead.
  constexpr int kPooledDeadlines = 3;
  session_.late_reply_due =
      now + (session_.pooled ? std::min(kPooledDeadlines * deadline_, connect_timeout_) : connect_timeout_);
  // The rest of a request cannot be sent once the engine writes to its rings again.
  if (state_ != State::in_flight || !background_->has_sent()) drop_link(last_failure_);
  pending_.abandon(Outcome::timeout);
  pacer_.round_timed_out(rows, catch_up_time_);
  recovery_.round_timed_out(deadline, !pending_.is_bulk()         ? Missed::decode
                                      : rows > kSmallestPieceRows ? Missed::large_piece
                                                                  : Missed::smallest_piece);
}

void Driver::read_reply(Duration waited) {
  const Bytes reply = session_.link->reply();
  const auto header = reply_header(reply, {.op = protocol::Op::step, .seq = session_.last_seq, .session = session_.id});
  if (!header) {
    drop_link("a reply does not answer its request");
    return fail_round(Outcome::bad_reply);
  }
  if (header->status != FrameStatus::ok) last_failure_ = describe_refusal(header->status);
  if (is_fatal(header->status)) {
    const Outcome outcome = session_.pooled ? Outcome::worker_error : Outcome::disabled;
    session_.refused_with = header->status;
    drop_link("a STEP was refused");
    return pending_.abandon(outcome);
  }
  if (header->status != FrameStatus::ok) {
    // INTERNAL usually means a drafter that is restarting. HELLO tells when it is back, without costing rounds.
    const bool wants_hello = header->status != FrameStatus::malformed && header->status != FrameStatus::capacity;
    if (wants_hello) drop_link(last_failure_);
    return fail_round(Outcome::worker_error);
  }

  const PendingRound::Settled settled = pending_.settle(reply.subspan(sizeof *header));
  if (!settled.fault.empty()) {
    drop_link(settled.fault);
    return fail_round(Outcome::bad_reply);
  }
  if (settled.any_failed) last_failure_ = "the worker failed an entry";
  // A caller that comes after the deadline says nothing of how long the round took.
  const Duration took = waited <= due_ - began_
                            ? waited
                            : std::min<Duration>(waited, std::chrono::microseconds{pending_.round().worker_us});
  if (settled.any_served) {
    session_.failed_connections = 0;
    const Duration workers_own =
        session_.has(protocol::kDeadlines) ? std::chrono::microseconds{pending_.round().worker_us} : Duration{};
    const std::uint32_t rows = pending_.catch_up_rows();
    pacer_.round_answered(rows, took - std::min(took, workers_own), catch_up_time_);
    pacer_.rows_taken(rows - settled.catch_up_rows_refused, rows);
    recovery_.round_answered(took, settled.any_drafted && (!pending_.is_bulk() || took <= deadline_));
  } else if (settled.any_failed) {
    recovery_.round_failed();
  }
  if (settled.stale_generation) {
    session_.id = 0;
    drop_link("the worker holds a newer generation of a slot");
  } else if (session_.pooled && (header->flags & protocol::kDraining) != 0) {
    move_on("the worker is draining");
  }
}

void Driver::move_on(std::string_view why) {
  session_.move_on = true;
  drop_link(why);
}

void Driver::fail_round(Outcome outcome) {
  pending_.forget_synced();
  pending_.abandon(outcome);
  recovery_.round_failed();
}

void Driver::drop_link(std::string_view why, bool by_peer) {
  last_failure_ = why;
  session_.prefers_projection = prefers_projection_;
  session_.worker_may_have_changed = by_peer;
  session_.link->kill();
  background_->withdraw_send();
  background_->reconnect(std::exchange(session_, {}), why);
}

std::optional<Bytes> Driver::call(protocol::Op op, Duration timeout) {
  const protocol::Header request{.op = op, .seq = ++session_.last_seq, .session = session_.id};
  const Time due = Clock::now() + timeout;
  const bool sent = session_.link->begin({static_cast<std::uint16_t>(op), request.seq, bytes_of(request), {}}) ||
                    keep_at(&transport::Link::finish_sending, due) == Progress::done;
  if (!sent || keep_at(&transport::Link::finish_receiving, due) != Progress::done) return {};
  const Bytes reply = session_.link->reply();
  const auto header = reply_header(reply, request);
  return header && header->status == FrameStatus::ok ? std::optional(reply.subspan(sizeof request)) : std::nullopt;
}

std::optional<std::string> Driver::fetch_stats() {
  require_round(false);
  await_late_reply(Clock::now() + bulk_deadline_);
  if (!take_live_session(Clock::now()) || session_.late_reply_due) {
    park_session();
    return {};
  }
  const std::optional<Bytes> body = call(protocol::Op::stats, bulk_deadline_);
  if (!body) {
    drop_link("the worker did not give its STATS");
    return {};
  }
  std::string json(reinterpret_cast<const char*>(body->data()), body->size());
  park_session();
  return json;
}

}  // namespace dspark::client
