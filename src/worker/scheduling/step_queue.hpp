#pragma once

#include "worker/health/guarded_drafter.hpp"
#include "worker/injector.hpp"
#include "worker/scheduling/batcher.hpp"
#include "worker/sessions/sessions.hpp"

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
    const Sessions* sessions = nullptr;
  };

  StepQueue(const Parts& parts, const Geometry& geometry, MutableBytes staging);

  /// Takes the step that the engine's state machine has begun.
  void add(Engine& engine, const Request& request, const protocol::SlotSet& reset_slots, Time received);
  [[nodiscard]] bool empty() const { return steps_.empty(); }
  /// Long steps are cut up only if `others_may_come`.
  void take_turn(bool others_may_come);
  /// The drafter has restarted, and lost what it had stored of them.
  void fail_all();

 private:
  struct Waiting {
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

  void run_merged_batch(std::size_t first);
  bool run(const Batch& batch, const SessionSettings& settings, std::span<Waiting* const> steps);
  void store_piece(Waiting& step);
  void answer(Waiting& step);

  Parts parts_;
  Batcher batcher_;
  std::vector<Waiting> steps_;
  /// The steps of one batch, and their work.
  std::vector<Waiting*> group_;
  std::vector<Work*> works_;
  /// When the drafter last returned.
  Time now_;
  log::Limited log_{log::Level::error};
};

}  // namespace dspark::worker
