// All that the drafter has still to do: the steps that wait for an answer, and the backlog that answered ones left.
#pragma once

#include "base/clock.hpp"
#include "protocol/slot_set.hpp"
#include "worker/scheduling/backlog.hpp"
#include "worker/scheduling/batcher.hpp"
#include "worker/session_settings.hpp"

namespace dspark::worker {

/// One engine's step, from its state machine's `begin` until it is answered.
struct Job {
  /// The engine's place. The settings and the format outlast the step, for the sake of its backlog.
  std::uint32_t place = 0;
  SessionSettings settings;
  Batch batch;
  /// The batch's own. Rows are taken off their fronts as they are stored, or moved to the backlog.
  std::span<Entry> entries;
  Time sent;
  /// When the answer should leave, with what has been done by then.
  Time due = kNever;

  // Sets of indices into `entries`.
  /// Those that are neither served nor failed.
  protocol::SlotSet open = {};
  /// Those of the open ones that the answer waits for.
  protocol::SlotSet awaited = {};
  protocol::SlotSet failed = {};

  Duration drafter_time = {};
  /// The drafter has had none of it.
  bool is_untouched = true;
  /// A batch that it shared has failed, so it runs by itself, to show whose fault that was.
  bool is_suspect = false;
  /// The drafter failed it as a whole.
  bool threw = false;
  /// There was no time for some of its decoding requests.
  bool was_shed = false;
  /// An entry failed because its slot's backlog had been dropped.
  bool lost_rows = false;
};

/// One slot's part of a batch.
struct Share {
  std::uint32_t slot = 0;
  /// How many of its unstored rows, from the oldest on.
  std::uint32_t row_count = 0;
  /// These are all of them, and its entry is served too.
  bool serves_entry = false;
};

/// Keeps the books, and makes no choices. It has no I/O or clock, and allocates only when it is made.
class Workload {
 public:
  struct Memory {
    MutableBytes staging;
    MutableBytes backlog;
  };

  Workload(const Geometry& geometry, std::size_t places, const Memory& memory);

  /// Opens every entry. The caller then says which are awaited.
  Job& add(const Job& job);
  /// The job has been answered.
  void remove(const Job& job);
  /// Oldest first.
  [[nodiscard]] std::span<Job* const> jobs() const { return waiting_; }
  [[nodiscard]] bool empty() const { return waiting_.empty() && backlog_.empty(); }

  /// The engine that the slot was last used by. Its job may have been answered.
  [[nodiscard]] Job& owner(std::uint32_t slot) { return jobs_[slots_[slot].place]; }
  /// Null unless the slot has an open entry.
  [[nodiscard]] Entry* open_entry(std::uint32_t slot);
  /// In the backlog and in its open entry.
  [[nodiscard]] std::uint32_t unstored_rows(std::uint32_t slot);
  /// Since when it has had such rows.
  [[nodiscard]] Time waiting_since(std::uint32_t slot) const { return slots_[slot].waiting_since; }
  [[nodiscard]] const Backlog& backlog() const { return backlog_; }

  /// The shares are of engines with the same settings and row format, and in the order of their rows.
  const Batch& make_batch(std::span<const Share> shares);
  /// Takes the outcome of the last batch that was made.
  void settle(std::span<const Share> shares, bool threw, Duration took);
  /// Moves the entry's rows to the backlog, as far as they fit there and in `max_bytes`. Gives the bytes moved.
  std::size_t park(Job& job, std::uint32_t index, std::size_t max_bytes);

  /// The drafter is told to forget the slot.
  void forget(std::uint32_t slot);
  /// The slot's next entry fails, if this loses it any rows. The client then sends its window again.
  void drop_backlog(std::uint32_t slot);

 private:
  struct Slot {
    std::uint32_t place = 0;
    /// Of its last entry, and where that entry's range began.
    std::uint32_t index = 0;
    std::int64_t range_begin = 0;
    Time waiting_since;
    bool lost_rows = false;
  };

  void add_to_batch(const Share& share);
  void settle_share(const Share& share, const Results& results, bool threw);

  std::vector<Job> jobs_;
  std::vector<Job*> waiting_;
  std::vector<Slot> slots_;
  Backlog backlog_;
  Batcher batcher_;
  const Batch* batch_ = nullptr;
};

}  // namespace dspark::worker
