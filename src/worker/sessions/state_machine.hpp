#pragma once

#include "protocol/hello.hpp"
#include "protocol/step_reply.hpp"
#include "worker/figures.hpp"
#include "worker/session_settings.hpp"

namespace dspark::worker {

constexpr bool needs_drafter(protocol::Op op) {
  return op == protocol::Op::hello || op == protocol::Op::step || op == protocol::Op::projection;
}

/// Every rule of dspark-v1 on the worker's side. It has no I/O, clock, lock or allocation and calls nobody: `begin`
/// says what its caller must do, so that tests, fuzzers and the simulator can drive the real thing.
class StateMachine {
 public:
  enum class Next {
    /// The reply is written.
    send,
    /// As `send`, after telling the drafter of the session.
    begin_session,
    /// As `send`. The caller then ends the session.
    end_session,
    /// The caller writes the body of STATS, SPEC or a well-formed PROJECTION, and seals the reply.
    render,
    /// The caller gives `batch()` to the drafter, unless it is empty, and calls `finish`.
    draft,
  };
  struct Begun {
    Next next = Next::send;
    protocol::Header request;
    FrameStatus status = FrameStatus::ok;
    std::size_t reply_bytes = 0;
    /// The message belongs to the session, so its connection is now the holder.
    bool in_session = false;
    /// The drafter's slots that it must forget first.
    protocol::SlotSet reset_slots;
  };
  struct Timing {
    std::uint32_t work_us = 0;
    std::uint32_t total_us = 0;
  };
  /// What a step's decode entries report on the round before.
  struct Verdicts {
    std::uint32_t verified_rounds = 0;
    std::uint32_t accepted_drafts = 0;
  };
  struct Finished {
    std::size_t reply_bytes = 0;
    /// The slots whose entries failed, which the drafter must forget, and why the last of them did.
    protocol::SlotSet reset_slots;
    std::size_t failed_entries = 0;
    std::string_view fault;
    std::size_t served_entries = 0;
  };

  StateMachine(protocol::Offer offer, std::string_view name, Counters& counters);

  /// `message` is nothing if its header was not valid.
  /// With `drafter_restarting`, HELLO and STEP are answered INTERNAL and change nothing.
  Begun begin(const std::optional<protocol::Message>& message, MutableBytes reply, bool drafter_restarting = false);
  [[nodiscard]] const Batch& batch() const { return batch_; }
  /// The batch's own. The caller may take rows off their fronts, once they are stored or kept.
  std::span<Entry> batch_entries() { return std::span(batch_entries_).first(batch_.entries.size()); }
  /// The indices of those that the engine insists on.
  [[nodiscard]] const protocol::SlotSet& awaited_entries() const { return awaited_; }
  /// `deferred` has the indices of those that were not served. The rows that are left in them were not taken.
  Finished finish(bool drafter_failed, const protocol::SlotSet& deferred, Timing timing, MutableBytes reply);

  /// The drafter has restarted with this spec, of the same geometry. The session ends if it rested on the old one.
  void forget_windows(const Spec& spec, bool offers_projection);
  void end_session() { session_.reset(); }
  /// Limits the next session to these of the drafter's slots, which it knows as 0, 1 and so on. At first it has all.
  void assign_slots(const protocol::SlotSet& slots);
  [[nodiscard]] const protocol::SlotSet& assigned_slots() const { return assigned_; }
  [[nodiscard]] std::uint32_t assigned_count() const { return assigned_count_; }

  struct Session {
    std::uint32_t id = 0;
    std::uint64_t last_seq = 0;
    SessionSettings settings;
    std::uint32_t extensions = 0;
    RowFormat format;
    /// The drafter has restarted since the last HELLO.
    bool lost_windows = false;

    [[nodiscard]] bool has(std::uint32_t extension) const { return (extensions & extension) != 0; }
  };
  [[nodiscard]] const std::optional<Session>& session() const { return session_; }
  [[nodiscard]] const protocol::Offer& offer() const { return offer_; }
  /// The worker's, with the session's window and limit on slots.
  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] protocol::HelloReply hello_reply(const protocol::Hello& asked) const {
    return protocol::make_hello_reply(offer_, name_, asked);
  }
  /// The last STEP that was well formed.
  [[nodiscard]] const protocol::StepRequest& step() const { return step_; }
  [[nodiscard]] const Verdicts& verdicts() const { return verdicts_; }

 private:
  struct Slot {
    std::optional<std::uint32_t> generation;
    Range range;
  };

  FrameStatus route(Bytes body, bool drafter_restarting, Begun& begun);
  std::size_t write_hello_reply(Bytes request_body, FrameStatus status, MutableBytes body) const;
  FrameStatus greet(Bytes body, Begun& begun);
  FrameStatus reset(Bytes body, Begun& begun);
  FrameStatus begin_step(Bytes body, Begun& begun);
  EntryStatus apply(const protocol::StepEntry& entry, protocol::SlotSet& reset_slots);
  void add_to_batch(std::size_t index, std::uint32_t first_row);
  void spread_results();
  void defer_entry(std::size_t batch_index);
  void settle_entry(std::size_t batch_index, bool drafter_failed, Finished& finished);
  void count_refusal(protocol::Op op, FrameStatus status);

  protocol::Offer offer_;
  Geometry geometry_;
  std::string name_;
  Counters* counters_;
  std::optional<Session> session_;
  std::array<Slot, kMaxExtendedSlots> slots_;
  protocol::SlotSet assigned_;
  std::uint32_t assigned_count_ = 0;
  std::array<std::uint8_t, kMaxExtendedSlots> drafter_slot_{};

  /// Of the last HELLO that was accepted.
  bool windows_kept_ = false;

  // The step between `begin` and `finish`.
  protocol::Header request_;
  protocol::StepRequest step_;
  protocol::StepReply reply_;
  Verdicts verdicts_;
  Batch batch_;
  protocol::SlotSet awaited_;
  std::array<Entry, kMaxExtendedSlots> batch_entries_;
  /// Where each entry of the batch is in the step, which may also have refused ones.
  std::array<std::uint8_t, kMaxExtendedSlots> step_index_{};
};

}  // namespace dspark::worker
