#include "worker/scheduling/step_queue.hpp"

namespace dspark::worker {
namespace {

using std::chrono::milliseconds;

constexpr std::string_view kLostRows =
    "its waiting rows were dropped, as when a connection ends, and must be sent again";

std::uint32_t clamped_us(Duration span) {
  return static_cast<std::uint32_t>(std::min<std::int64_t>(whole_us(span), std::numeric_limits<std::uint32_t>::max()));
}

}  // namespace

StepQueue::StepQueue(const Parts& parts, const Geometry& geometry, const Workload::Memory& memory)
    : parts_(parts),
      scheduler_(geometry, parts.figures->engines.size(), memory),
      callers_(parts.figures->engines.size()) {}

Company StepQueue::company() const {
  Duration deadline = Duration::max();
  for (const Engine& engine : parts_.sessions->engines()) {
    if (engine.holder != 0) deadline = std::min(deadline, callers_[engine.place].decode_deadline);
  }
  return {parts_.sessions->connected_count(), deadline == Duration::max() ? Company::kUsualDeadline : deadline,
          parts_.drafter->reads_step_ids()};
}

void StepQueue::add(Engine& engine, const Request& request, const protocol::SlotSet& reset_slots, Time received) {
  StateMachine& machine = engine.machine;
  const StateMachine::Session session = machine.session().value_or(StateMachine::Session{});
  Caller& caller = callers_[engine.place];
  Job job{.place = engine.place,
          .settings = session.settings,
          .batch = machine.batch(),
          .entries = machine.batch_entries(),
          .sent = received};
  caller.late_after = kNever;
  if (session.has(protocol::kDeadlines)) {
    const protocol::StepHead& head = machine.step().head;
    const Duration deadline = milliseconds{head.deadline_ms};
    job.sent = caller.clock.sent_at(head.sent_us, received);
    // The last tenth is for batches that take longer than predicted.
    job.due = job.sent + deadline * 9 / 10;
    job.awaited = machine.awaited_entries();
    caller.late_after = job.sent + deadline;
    caller.decode_deadline = milliseconds{head.decode_deadline_ms};
    if ((head.flags & protocol::kFollowsSlowRound) != 0 && caller.unlogged &&
        caller.unlogged->step.step_id + 1 == head.step_id) {
      slow_log_("{}", *caller.unlogged);
    }
  }
  // Of its delay, the part during which the drafter or a stall kept this thread from reading it is the worker's.
  const Duration unread = std::max(busy_until_ - job.sent, stalled_since(job.sent, received));
  caller.arrived = received - std::min(unread, received - job.sent);
  caller.engine = &engine;
  caller.connection = request.connection;
  caller.reply = request.reply;
  caller.pooled = protocol::is_pooled(session.extensions);
  engine.in_step = true;
  engine.figures->steps.add();
  engine.figures->verified_rounds.add(machine.verdicts().verified_rounds);
  engine.figures->accepted_drafts.add(machine.verdicts().accepted_drafts);
  job.threw = !reset(reset_slots, received);
  if (job.threw) parts_.health->step_ended(DrafterHealth::StepResult::threw);
  scheduler_.add(job, company());
}

bool StepQueue::reset(const protocol::SlotSet& slots, Time now) {
  scheduler_.forget(slots);
  return parts_.drafter->reset(slots, now);
}

void StepQueue::start_over(const Engine& engine, const protocol::SlotSet& reset_slots) {
  callers_[engine.place].clock = {};
  callers_[engine.place].decode_deadline = Company::kUsualDeadline;
  scheduler_.forget(reset_slots);
  if (engine.machine.session()) scheduler_.drop_backlog(engine.machine.assigned_slots());
}

void StepQueue::take_turn() {
  const Company present = company();
  now_ = (*parts_.clock)();
  const Scheduler::Turn turn = scheduler_.plan(now_, present);
  const bool threw = turn.batch != nullptr && !run(turn, present);
  Tally tally;
  while (const Job* job = scheduler_.take_ready(now_, present)) answer(*job, tally);

  // One batch is one success or failure, however many engines it touched.
  using Result = DrafterHealth::StepResult;
  if (threw) {
    if (!turn.is_rerun) parts_.health->step_ended(Result::threw);
  } else if (turn.batch != nullptr && tally.served + tally.failed > 0) {
    parts_.health->step_ended(tally.served > 0 ? Result::some_entry_served : Result::every_entry_failed);
  }
}

bool StepQueue::run(const Scheduler::Turn& turn, const Company& present) {
  const Time began = now_;
  const bool was_delayed = turn.job_count > 0 && parts_.injector->delay();
  const bool succeeded = parts_.drafter->step(*turn.batch, turn.settings, was_delayed ? (*parts_.clock)() : began);
  busy_until_ = now_ = (*parts_.clock)();
  scheduler_.finish(!succeeded, now_ - began, now_, present);
  if (succeeded && turn.job_count > 1) parts_.figures->merged_steps.add(turn.job_count);
  if (!succeeded && turn.job_count == 0) parts_.drafter->check_health();
  return succeeded;
}

void StepQueue::answer(const Job& job, Tally& tally) {
  Caller& caller = callers_[job.place];
  Engine& engine = *caller.engine;
  job.failed.for_each([&](std::uint32_t index) { job.batch.results.failed[index] = 1; });
  const StateMachine::Timing timing{clamped_us(job.drafter_time), clamped_us(now_ - caller.arrived)};
  const StateMachine::Finished finished = engine.machine.finish(job.threw, job.open, timing, caller.reply);
  engine.in_step = false;
  parts_.figures->worker_us.record(timing.total_us);
  if (now_ > caller.late_after) engine.figures->late_rounds.add();
  if (job.was_shed) engine.figures->shed_rounds.add();

  tally.served += finished.served_entries;
  if (finished.failed_entries > 0) {
    if (!job.threw) log_("an entry was answered INTERNAL: {}", job.lost_rows ? kLostRows : finished.fault);
    if (tally.failed == 0) parts_.drafter->check_health();
    reset(finished.reset_slots, (*parts_.clock)());
    tally.failed += finished.failed_entries;
  }
  if (caller.pooled && parts_.sessions->is_draining())
    store(caller.reply, offsetof(protocol::Header, flags), protocol::kDraining);
  const std::optional<std::size_t> bytes = parts_.injector->tamper(engine.machine, caller.reply, finished.reply_bytes);
  bytes ? parts_.transport->send(caller.connection, *bytes) : parts_.transport->close(caller.connection);
  log_if_slow(job, caller);
  if (!log::is_debug()) return;
  const protocol::StepHead& head = engine.machine.step().head;
  log::debug("step {} of \"{}\": {} entries, {} rows, {} failed; {} us in the drafter, {} us in all", head.step_id,
             quotable(engine.figures->name()), head.entry_count, head.row_count, finished.failed_entries,
             timing.work_us, timing.total_us);
}

void StepQueue::log_if_slow(const Job& job, Caller& caller) {
  StepTimes& times = caller.unlogged.emplace(StepTimes{.engine = caller.engine->figures,
                                                       .step = caller.engine->machine.step().head,
                                                       .link = caller.arrived - job.sent,
                                                       .queue = now_ - caller.arrived - job.drafter_time,
                                                       .drafter = job.drafter_time,
                                                       .met_stall = stalled_since(job.sent, now_) > Duration{},
                                                       .verdict = "was slow or lost for its engine, but here took"});
  const Duration deadline = caller.late_after == kNever ? Company::kUsualDeadline : caller.late_after - job.sent;
  if (!protocol::is_slow(now_ - job.sent, deadline)) return;
  times.verdict = now_ > caller.late_after ? "was late," : "was slow,";
  slow_log_("{}", times);
  caller.unlogged.reset();
}

}  // namespace dspark::worker
