#include "worker/scheduling/step_queue.hpp"

namespace dspark::worker {
namespace {

std::uint32_t clamped_us(Duration span) {
  return static_cast<std::uint32_t>(std::min<std::int64_t>(whole_us(span), std::numeric_limits<std::uint32_t>::max()));
}

}  // namespace

StepQueue::StepQueue(const Parts& parts, const Geometry& geometry, MutableBytes staging)
    : parts_(parts), batcher_(geometry, staging) {
  steps_.reserve(kMaxEngines);
  group_.reserve(kMaxEngines);
  works_.reserve(kMaxEngines);
}

void StepQueue::add(Engine& engine, const Request& request, const protocol::SlotSet& reset_slots, Time received) {
  const StateMachine::Session session = engine.machine.session().value_or(StateMachine::Session{});
  engine.in_step = true;
  engine.figures->steps.add();
  steps_.push_back({.engine = &engine,
                    .connection = request.connection,
                    .reply = request.reply,
                    .settings = session.settings,
                    .pooled = protocol::is_pooled(session.extensions),
                    .received = received,
                    .work = {engine.machine.batch(), engine.machine.batch_entries()},
                    .threw = !parts_.drafter->reset(reset_slots, received)});
}

void StepQueue::fail_all() {
  for (Waiting& step : steps_) step.threw = true;
}

void StepQueue::take_turn(bool others_may_come) {
  for (Waiting& step : steps_) step.cut_up = others_may_come && !step.threw && batcher_.is_long(step.work);
  for (std::size_t index = 0; index < steps_.size(); ++index) {
    if (steps_[index].engine != nullptr && !steps_[index].cut_up) run_merged_batch(index);
  }
  std::erase_if(steps_, [](const Waiting& step) { return step.engine == nullptr; });
  // The oldest goes on until it is done, since sharing the time would only make all of them late.
  if (!steps_.empty()) store_piece(steps_.front());
}

void StepQueue::run_merged_batch(std::size_t first) {
  Waiting& leader = steps_[first];
  const SessionSettings& settings = leader.settings;
  const bool sampled = settings.mode == Mode::sampled;
  group_.assign(1, &leader);
  if (steps_.size() > 1 && !leader.threw) {
    std::uint32_t rows = leader.work.row_count();
    for (Waiting& step : std::span(steps_).subspan(first + 1)) {
      if (step.engine == nullptr || step.cut_up || step.threw || step.settings != settings) continue;
      if (step.work.batch.format != leader.work.batch.format) continue;
      if (sampled && !parts_.drafter->reads_step_ids() && step.work.batch.step_id != leader.work.batch.step_id)
        continue;
      if (!batcher_.can_merge(rows + step.work.row_count())) continue;
      rows += step.work.row_count();
      group_.push_back(&step);
    }
  }

  bool merged = false;
  if (group_.size() > 1) {
    works_.clear();
    for (Waiting* step : group_) works_.push_back(&step->work);
    merged = run(batcher_.merge(works_, sampled), settings, group_);
  }
  if (merged) {
    batcher_.split_results(works_, sampled);
    parts_.figures->merged_steps.add(group_.size());
  }
  // If a merged batch threw, each runs again alone, so that only the one at fault fails. Storing rows twice is
  // harmless.
  for (Waiting* const& step : group_) {
    if (step->threw) now_ = Clock::now();
    if (!merged && !step->threw) step->threw = !run(step->work.batch, settings, {&step, 1});
    answer(*step);
  }
}

bool StepQueue::run(const Batch& batch, const SessionSettings& settings, std::span<Waiting* const> steps) {
  const Time began = Clock::now();
  const bool succeeded = parts_.drafter->step(batch, settings, parts_.injector->delay() ? Clock::now() : began);
  now_ = Clock::now();
  for (Waiting* step : steps) step->drafter_time += now_ - began;
  return succeeded;
}

void StepQueue::store_piece(Waiting& step) {
  const Time began = Clock::now();
  step.threw =
      !parts_.drafter->step(batcher_.cut_piece(step.work, step.settings.mode == Mode::sampled), step.settings, began);
  const Duration took = Clock::now() - began;
  step.drafter_time += took;
  batcher_.finish_piece(step.work, took);
}

void StepQueue::answer(Waiting& step) {
  Engine& engine = *std::exchange(step.engine, nullptr);
  const Batch& batch = step.work.batch;
  step.work.failed.for_each([&](std::uint32_t index) { batch.results.failed[index] = 1; });
  const StateMachine::Timing timing{clamped_us(step.drafter_time), clamped_us(now_ - step.received)};
  const StateMachine::Finished finished = engine.machine.finish(step.threw, timing, step.reply);
  engine.in_step = false;
  parts_.figures->worker_us.record(timing.total_us);

  if (!batch.entries.empty()) {
    using Result = DrafterHealth::StepResult;
    const bool served = finished.failed_entries < batch.entries.size();
    parts_.health->step_ended(step.threw ? Result::threw
                              : served   ? Result::some_entry_served
                                         : Result::every_entry_failed);
  }
  if (finished.failed_entries > 0) {
    if (!step.threw) log_("an entry was answered INTERNAL: {}", finished.fault);
    parts_.drafter->check_health();
    parts_.drafter->reset(finished.reset_slots, Clock::now());
  }
  if (step.pooled && parts_.sessions->is_draining())
    store(step.reply, offsetof(protocol::Header, flags), protocol::kDraining);
  const std::optional<std::size_t> bytes = parts_.injector->tamper(engine.machine, step.reply, finished.reply_bytes);
  bytes ? parts_.transport->send(step.connection, *bytes) : parts_.transport->close(step.connection);
  if (!log::is_debug()) return;
  const protocol::StepHead& head = engine.machine.step().head;
  log::debug("step {} of \"{}\": {} entries, {} rows, {} failed; {} us in the drafter, {} us in all", head.step_id,
             quotable(engine.figures->name()), head.entry_count, head.row_count, finished.failed_entries,
             timing.work_us, timing.total_us);
}

}  // namespace dspark::worker
