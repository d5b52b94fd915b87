#include "worker/scheduling/scheduler.hpp"

#include <utility>

namespace dspark::worker {
namespace {

// Shares of the decode deadline.
/// What a round waits for prompts that are not worth deferring, and what a drafting batch spends on awaited ones.
constexpr int kCheapPromptsShare = 50, kAwaitedPromptsShare = 10;
/// A turn of prompts is as long as the oldest has waited, within these.
constexpr int kShortestTurnShare = 25, kLongestTurnShare = 5;
/// A drafting batch among several engines. A step that just misses it must have time for the next, and for the prompts
/// between the two.
constexpr int kDraftingShare = 3;

/// A prompt that has waited so many deadlines is stored even if that costs other requests a round.
constexpr int kStarvingDeadlines = 10;
/// A prompt goes before a shorter one once it has waited this many times the difference in their costs.
constexpr int kPatienceOfLongPrompts = 8;
/// An engine without drafts adds one row a round, so a smaller piece would never catch up.
constexpr std::uint32_t kFewestRows = 2;

bool can_share_batch(const Job& a, const Job& b, const Company& company) {
  return &a == &b ||
         (!a.is_suspect && !b.is_suspect && a.settings == b.settings && a.batch.format == b.batch.format &&
          (a.settings.mode == Mode::greedy || company.merges_step_ids || a.batch.step_id == b.batch.step_id));
}

Duration turn_of_prompts(Duration oldest_wait, const Company& company) {
  return std::clamp(oldest_wait, company.deadline / kShortestTurnShare, company.deadline / kLongestTurnShare);
}

}  // namespace

void Scheduler::Plan::clear() {
  shares.clear();
  drafts = rows = prompt_rows = 0;
  time = {};
  due = kNever;
}

Scheduler::Scheduler(const Geometry& geometry, std::size_t places, const Workload::Memory& memory)
    : workload_(geometry, places, memory),
      max_slots_(geometry.max_slots),
      max_rows_(geometry.max_rows),
      // A request that was shed comes back with the rows of two rounds.
      most_decode_rows_(std::min(2 * (1 + geometry.num_spec), geometry.max_rows)),
      decode_rows_(most_decode_rows_),
      drafted_at_(geometry.max_slots) {
  drafts_.shares.reserve(max_slots_);
  stores_.shares.reserve(max_slots_);
  ranked_.reserve(max_slots_);
}

void Scheduler::add(const Job& job, const Company& company) {
  Job& added = workload_.add(job);
  added.awaited = {};
  bool decodes = false;
  added.open.for_each(
      [&](std::uint32_t index) { decodes |= job.entries[index].wanted > 0 && !is_prompt(job.entries[index].slot); });
  std::uint32_t cheap_rows = 0;
  const auto is_cheap = [&](std::uint32_t rows) {
    const bool fits = storing_.predict(cheap_rows + rows) <= company.deadline / kCheapPromptsShare;
    if (fits) cheap_rows += rows;
    return fits;
  };
  added.open.for_each([&](std::uint32_t index) {
    const Entry& entry = job.entries[index];
    // Where nobody decodes, the round has nothing better to wait for than its prompts' drafts.
    if (job.due == kNever || job.awaited.contains(index) || !is_prompt(entry.slot) || (!decodes && entry.wanted > 0) ||
        is_cheap(workload_.unstored_rows(entry.slot))) {
      added.awaited.insert(index);
    }
  });
}

Scheduler::Turn Scheduler::plan(Time now, const Company& company) {
  drafts_.clear();
  for (const Job* job : workload_.jobs()) {
    if (job->awaited.empty() || job->threw) return {};
  }
  for (const Job* job : workload_.jobs()) {
    if (drafts_.shares.empty()) plan_drafts(*job, now, company);
  }
  running_ = &drafts_;
  // A lone engine's prompts have the time between its rounds.
  if (drafts_.shares.empty() || !company.is_alone()) {
    plan_stores(now, company);
    const Duration oldest_wait = now - std::min(now, oldest_prompt_);
    const bool costs_drafts = now + stores_.time + drafts_.time > drafts_.due;
    const bool is_their_turn = stored_for_ < turn_of_prompts(oldest_wait, company) &&
                               (!costs_drafts || oldest_wait > kStarvingDeadlines * company.deadline);
    if (!stores_.shares.empty() && (drafts_.shares.empty() || is_their_turn)) running_ = &stores_;
  }
  if (give_up_steps_due_before(now + running_->time, *running_) || running_->shares.empty()) return {};

  const Job& first = workload_.owner(running_->shares.front().slot);
  Turn turn{&workload_.make_batch(running_->shares), first.settings, 0, first.is_suspect};
  const Job* previous = nullptr;
  for (const Share& share : running_->shares) {
    const Job& job = workload_.owner(share.slot);
    if (workload_.open_entry(share.slot) != nullptr && std::exchange(previous, &job) != &job) ++turn.job_count;
  }
  return turn;
}

void Scheduler::add_entry(std::uint32_t slot) {
  const std::uint32_t rows = workload_.unstored_rows(slot);
  drafts_.shares.push_back({slot, rows, true});
  drafts_.drafts += workload_.open_entry(slot)->wanted > 0 ? 1 : 0;
  drafts_.rows += rows;
  drafts_.prompt_rows += rows > decode_rows_ ? rows : 0;
  drafts_.time = drafting_.predict(drafts_.drafts) + storing_.predict(drafts_.prompt_rows);
  drafts_.due = std::min(drafts_.due, workload_.owner(slot).due);
}

void Scheduler::plan_drafts(const Job& leader, Time now, const Company& company) {
  for (const Job* job : workload_.jobs()) {
    if (!can_share_batch(leader, *job, company)) continue;
    job->open.for_each([&](std::uint32_t index) {
      if (!is_prompt(job->entries[index].slot)) add_entry(job->entries[index].slot);
    });
  }
  // A drafter's fixed cost may be more than the share, and batches that are all overhead would help nobody.
  const Duration longest =
      company.is_alone() ? Duration::max() : std::max(company.deadline / kDraftingShare, 2 * drafting_.predict(1));
  if (drafts_.time > longest || now + drafts_.time > drafts_.due || drafts_.rows > max_rows_) {
    shed(now, longest);
  } else {
    for (const Job* job : workload_.jobs()) {
      if (can_share_batch(leader, *job, company)) add_prompts_that_fit(*job, now, company);
    }
  }
  // In the order in which their rows lie.
  const auto order = [this](const Share& share) {
    return std::pair(workload_.owner(share.slot).place, workload_.open_entry(share.slot));
  };
  if (!std::ranges::is_sorted(drafts_.shares, {}, order)) std::ranges::sort(drafts_.shares, {}, order);
}

void Scheduler::shed(Time now, Duration longest) {
  ranked_.clear();
  Time latest_due = now;
  for (const Share& share : drafts_.shares) {
    ranked_.emplace_back(drafted_at_[share.slot], share.slot);
    latest_due = std::max(latest_due, workload_.owner(share.slot).due);
  }
  std::ranges::sort(ranked_);
  const std::uint32_t fitting =
      drafting_.largest_within(std::min(longest, latest_due - now), static_cast<std::uint32_t>(ranked_.size()));
  const Time end = now + drafting_.predict(fitting);
  drafts_.clear();
  for (const auto& [drafted_at, slot] : ranked_) {
    const Job& job = workload_.owner(slot);
    // A step with most of its time left gets one try, whatever the cost. Otherwise a drafter that had once been too
    // slow would never be measured again.
    const bool may_go = fitting > 0 ? job.due >= end : job.is_untouched && job.due - now > now - job.sent;
    if (may_go && drafts_.rows + workload_.unstored_rows(slot) <= max_rows_) add_entry(slot);
    if (drafts_.shares.size() == std::max(fitting, 1U)) return;
  }
}

void Scheduler::add_prompts_that_fit(const Job& job, Time now, const Company& company) {
  job.awaited.for_each([&](std::uint32_t index) {
    const std::uint32_t slot = job.entries[index].slot;
    const std::uint32_t rows = workload_.unstored_rows(slot);
    if (rows <= decode_rows_ || drafts_.rows + rows > max_rows_) return;
    const Duration storing = storing_.predict(drafts_.prompt_rows + rows);
    const bool has_free_hand = company.is_alone() && (job.due == kNever || storing_.knows(kFewestRows));
    const bool takes_too_long = !has_free_hand && storing > company.deadline / kAwaitedPromptsShare;
    const Time end = now + storing + drafting_.predict(drafts_.drafts + 1);
    if (!takes_too_long && end <= std::min(drafts_.due, job.due)) add_entry(slot);
  });
}

void Scheduler::plan_stores(Time now, const Company& company) {
  stores_.clear();
  ranked_.clear();
  oldest_prompt_ = kNever;
  for (std::uint32_t slot = 0; slot < max_slots_; ++slot) {
    const std::uint32_t rows = workload_.unstored_rows(slot);
    if (rows <= (workload_.open_entry(slot) != nullptr ? decode_rows_ : 0)) continue;
    const Time since = workload_.waiting_since(slot);
    ranked_.emplace_back(since + kPatienceOfLongPrompts * storing_.predict(rows), slot);
    oldest_prompt_ = std::min(oldest_prompt_, since);
  }
  if (ranked_.empty()) return;
  std::ranges::sort(ranked_);

  // A batch holds one engine's prompts, so that a failure is that engine's alone.
  const Job& job = workload_.owner(ranked_.front().second);
  const Duration turn = std::max(turn_of_prompts(now - oldest_prompt_, company), 2 * storing_.predict(kFewestRows));
  const Duration until_due = job.due - now - drafting_.predict(static_cast<std::uint32_t>(job.entries.size()));
  const Duration time = company.is_alone() && !job.awaited.empty() ? std::max(turn, until_due) : turn;
  // The first piece is the smallest, which shows the drafter's fixed cost.
  const std::uint32_t fitting = storing_.knows(kFewestRows) ? storing_.largest_within(time, max_rows_) : 0;
  const std::uint32_t row_limit = std::min(std::max(fitting, kFewestRows), max_rows_);
  for (const auto& [rank, slot] : ranked_) {
    if (&workload_.owner(slot) != &job || stores_.rows == row_limit) continue;
    // A drafter may expect a request's newest row in the batch that drafts from it.
    const Entry* const entry = workload_.open_entry(slot);
    const std::uint32_t rows = workload_.unstored_rows(slot) - (entry != nullptr && entry->wanted > 0 ? 1 : 0);
    stores_.shares.push_back({slot, std::min(rows, row_limit - stores_.rows)});
    stores_.rows += stores_.shares.back().row_count;
  }
  stores_.prompt_rows = stores_.rows;
  stores_.time = storing_.predict(stores_.rows);
}

bool Scheduler::give_up_steps_due_before(Time end, const Plan& plan) {
  bool any = false;
  for (Job* job : workload_.jobs()) {
    if (job->due > end && !plan.shares.empty()) continue;
    const auto serves_it = [&](const Share& share) {
      return share.serves_entry && &workload_.owner(share.slot) == job;
    };
    if (std::ranges::any_of(plan.shares, serves_it)) continue;
    job->awaited.for_each([&](std::uint32_t index) {
      job->was_shed |= job->entries[index].wanted > 0 && !is_prompt(job->entries[index].slot);
    });
    job->awaited = {};
    any = true;
  }
  return any;
}

void Scheduler::finish(bool threw, Duration took, Time now, const Company& company) {
  const Plan& plan = *running_;
  workload_.settle(plan.shares, threw, took);
  stored_for_ = &plan == &stores_ ? stored_for_ + took : Duration{};
  if (threw) return;
  for (const Share& share : plan.shares) {
    if (share.serves_entry) drafted_at_[share.slot] = now;
  }
  if (plan.prompt_rows == 0) return drafting_.record(plan.drafts, took);
  if (plan.drafts == 0) {
    storing_.record(plan.prompt_rows, took);
    // For a very slow drafter, even a few rows are a prompt.
    const Duration affordable = storing_.predict(kFewestRows) + company.deadline / 2;
    decode_rows_ = std::max(storing_.largest_within(affordable, most_decode_rows_), 1U);
    return;
  }
  // A batch of both kinds shows only that its drafts cost at most its time, and its rows at least the rest.
  const Duration drafting = drafting_.predict(plan.drafts);
  if (took < drafting) drafting_.record(plan.drafts, took);
  if (took - drafting > storing_.predict(plan.prompt_rows)) storing_.record(plan.prompt_rows, took - drafting);
}

const Job* Scheduler::take_ready(Time now, const Company& company) {
  const auto jobs = workload_.jobs();
  const auto ready = std::ranges::find_if(jobs, [](const Job* job) { return job->awaited.empty() || job->threw; });
  if (ready == jobs.end()) return nullptr;
  Job& job = **ready;
  // An engine that has stopped waiting will not hear that its rows were taken, and sends them again.
  const bool is_abandoned = now - job.due > job.due - job.sent;
  if (!job.open.empty() && !job.threw && !is_abandoned) {
    // No engine takes more than twice its share of the backlog.
    const Backlog& backlog = workload_.backlog();
    std::size_t room_bytes = 2 * backlog.capacity_bytes() / std::max<std::size_t>(company.connected, 1);
    for (std::uint32_t slot = 0; slot < max_slots_; ++slot) {
      if (&workload_.owner(slot) != &job) continue;
      room_bytes -= std::min(room_bytes, backlog.positions(slot).size() * job.batch.format.row_bytes());
    }
    job.open.for_each([&](std::uint32_t index) {
      // A few rows are cheaper to send again than to store by themselves.
      const Entry& entry = job.entries[index];
      if (entry.row_count > decode_rows_ || entry.wanted == 0) room_bytes -= workload_.park(job, index, room_bytes);
    });
  }
  answered_ = job;
  workload_.remove(job);
  return &answered_;
}

void Scheduler::forget(const protocol::SlotSet& slots) {
  slots.for_each([this](std::uint32_t slot) { workload_.forget(slot); });
}

void Scheduler::drop_backlog(const protocol::SlotSet& slots) {
  slots.for_each([this](std::uint32_t slot) { workload_.drop_backlog(slot); });
}

void Scheduler::fail_all() {
  forget(protocol::SlotSet::first(max_slots_));
  for (Job* job : workload_.jobs()) job->threw = true;
}

}  // namespace dspark::worker
