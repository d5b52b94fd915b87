// How the drafter's time is shared among engines, and between their drafts and their prompts.
//
// A batch either drafts or stores. A drafting batch serves every entry that waits with only a few new rows, whoever
// sent it, and a step is answered as soon as those of its entries are served. Its prompts are moved to the backlog, and
// stored while the engine verifies: shortest first, but sooner the longer they have waited. While both kinds of work
// wait, they take turns.
//
// All bounds are shares of the engines' decode deadline, and become sizes through the measured cost of past batches. A
// step that the next batch would make late is answered first. If the drafts do not all fit, the requests that have gone
// longest without get them.
//
// A session without deadlines is a step that is never due and awaits all of its entries. The scheduler has no I/O, is
// told the time, and allocates only when it is made.
#pragma once

#include "worker/scheduling/cost_curve.hpp"
#include "worker/scheduling/workload.hpp"

namespace dspark::worker {

/// What the worker's engines ask of the next batch.
struct Company {
  static constexpr Duration kUsualDeadline = std::chrono::milliseconds{50};

  std::size_t connected = 1;
  /// The shortest of their decode deadlines.
  Duration deadline = kUsualDeadline;
  /// Whether sampled steps with different step ids may share a batch.
  bool merges_step_ids = false;

  [[nodiscard]] bool is_alone() const { return connected <= 1; }
};

class Scheduler {
 public:
  struct Turn {
    /// Null if there is nothing to do but answer.
    const Batch* batch = nullptr;
    SessionSettings settings;
    /// How many steps wait for it.
    std::size_t job_count = 0;
    /// It repeats part of a batch that failed.
    bool is_rerun = false;
  };

  Scheduler(const Geometry& geometry, std::size_t places, const Workload::Memory& memory);

  /// `job.awaited` has the entries that the engine insists on.
  void add(const Job& job, const Company& company);
  [[nodiscard]] bool has_work() const { return !workload_.empty(); }

  /// The caller runs the batch if there is one and calls `finish`, and then answers the steps that are ready.
  Turn plan(Time now, const Company& company);
  void finish(bool threw, Duration took, Time now, const Company& company);
  /// A step that awaits nothing more, with its prompts moved to the backlog. Its open entries are deferred. It is valid
  /// until the next call.
  const Job* take_ready(Time now, const Company& company);

  void forget(const protocol::SlotSet& slots);
  /// For an engine that has gone, or may have changed its settings.
  void drop_backlog(const protocol::SlotSet& slots);
  /// The drafter has restarted, and lost what it had stored.
  void fail_all();

 private:
  struct Plan {
    std::vector<Share> shares;
    std::uint32_t drafts = 0;
    std::uint32_t rows = 0;
    /// Those of the rows that are not a decode round's.
    std::uint32_t prompt_rows = 0;
    Duration time{};
    /// The earliest of its steps.
    Time due = kNever;

    void clear();
  };

  [[nodiscard]] bool is_prompt(std::uint32_t slot) { return workload_.unstored_rows(slot) > decode_rows_; }
  void plan_drafts(const Job& leader, Time now, const Company& company);
  void shed(Time now, Duration longest);
  void add_prompts_that_fit(const Job& job, Time now, const Company& company);
  void add_entry(std::uint32_t slot);
  void plan_stores(Time now, const Company& company);
  /// True if the plan must wait until some steps have been answered.
  bool give_up_steps_due_before(Time end, const Plan& plan);

  Workload workload_;
  std::uint32_t max_slots_;
  std::uint32_t max_rows_;
  std::uint32_t most_decode_rows_;
  /// An entry with more unstored rows than this has a prompt.
  std::uint32_t decode_rows_;
  /// By the number of entries drafted, and of rows stored.
  CostCurve drafting_{Duration{}};
  CostCurve storing_{std::chrono::microseconds{100}};

  Job answered_;
  Plan drafts_;
  Plan stores_;
  const Plan* running_ = nullptr;
  /// The time that prompts have had since the last drafting batch.
  Duration stored_for_{};
  Time oldest_prompt_ = kNever;
  std::vector<Time> drafted_at_;
  /// For choosing among slots, best first.
  std::vector<std::pair<Time, std::uint32_t>> ranked_;
};

}  // namespace dspark::worker
