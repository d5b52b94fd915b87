#pragma once

#include "worker/batcher.hpp"
#include "worker/engines.hpp"
#include "worker/guarded_drafter.hpp"
#include "worker/injector.hpp"

namespace dspark::worker {

/// The steps that have been accepted and not yet answered: at most one for each engine.
///
/// Each turn serves all the short ones, in as few batches as can be, and then one piece of a long one. So nobody waits
/// for a batch to fill, or for more than a piece of another engine's prompt.
class StepQueue {
 public:
  struct Parts {
    GuardedDrafter* drafter = nullptr;
    DrafterHealth* health = nullptr;
    Transport* transport = nullptr;
    Injector* injector = nullptr;
    Figures* figures = nullptr;
  };

  StepQueue(const Parts& parts, const Geometry& geometry, MutableBytes staging);

  /// Takes the step that the engine's state machine has begun.
  void add(Engine& engine, const Request& request, const protocol::SlotSet& reset_slots, Time received);
  [[nodiscard]] bool empty() const { return steps_.empty(); }
  /// Long steps are cut up only if `others_may_come`.
  void take_turn(bool others_may_come);
  /// The drafter has restarted, and lost what it had stored of them.
  void fail_all();
  void set_reads_step_ids(bool reads) { reads_step_ids_ = reads; }

  /// Any thread may call these two.
  void drain() { draining_ = true; }
  [[nodiscard]] bool is_draining() const { return draining_.load(std::memory_order_relaxed); }

 private:
  struct Step {
    /// Null once it has been answered.
    Engine* engine = nullptr;
    ConnectionId connection = 0;
    MutableBytes reply;
    SessionSettings settings;
    bool pooled = false;
    Time received;
    Work work;
    Duration drafter_time = {};
    /// The drafter failed it as a whole.
    bool threw = false;
    bool cut_up = false;
  };

  void serve_with_its_like(std::size_t first);
  bool run(const Batch& batch, const SessionSettings& settings, std::span<Step* const> steps);
  void store_piece(Step& step);
  void answer(Step& step);

  Parts parts_;
  Batcher batcher_;
  bool reads_step_ids_ = false;
  std::atomic<bool> draining_{false};
  std::vector<Step> steps_;
  /// The steps of one batch, and their work.
  std::vector<Step*> group_;
  std::vector<Work*> works_;
  /// When the drafter last returned.
  Time now_;
  log::Limited log_{log::Level::error};
};

}  // namespace dspark::worker
