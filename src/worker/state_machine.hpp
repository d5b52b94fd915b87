#pragma once

#include "protocol/hello.hpp"
#include "protocol/step_reply.hpp"
#include "worker/figures.hpp"

namespace dspark::worker {

constexpr bool needs_drafter(protocol::Op op) { return op == protocol::Op::hello || op == protocol::Op::step; }

/// Every rule of dspark-v1 on the worker's side. It has no I/O, clock, lock or allocation and calls nobody: `begin`
/// says what its caller must do, so that tests, fuzzers and the simulator can drive the real thing.
class StateMachine {
 public:
  enum class Next {
    /// The reply is written.
    send,
    /// As `send`, after telling the drafter of the session.
    begin_session,
    /// The caller writes the STATS body and seals the reply.
    render_stats,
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
    /// A bit for each slot that the drafter must forget first.
    std::uint32_t reset_slots = 0;
  };
  struct Timing {
    std::uint32_t work_us = 0;
    std::uint32_t total_us = 0;
  };
  struct Finished {
    std::size_t reply_bytes = 0;
    /// The slots whose entries failed, which the drafter must forget, and why the last of them did.
    std::uint32_t reset_slots = 0;
    std::string_view fault;
  };

  StateMachine(Spec spec, std::string_view name, Counters& counters);

  /// `message` is nothing if its header was not valid.
  /// With `drafter_restarting`, HELLO and STEP are answered INTERNAL and change nothing.
  Begun begin(const std::optional<protocol::Message>& message, MutableBytes reply, bool drafter_restarting = false);
  [[nodiscard]] const Batch& batch() const { return batch_; }
  Finished finish(bool drafter_failed, Timing timing, MutableBytes reply);

  /// The drafter has restarted with this spec, of the same geometry. The session ends if it rested on the old one.
  void forget_windows(const Spec& spec);
  void end_session() { session_.reset(); }

  struct Session {
    std::uint32_t id = 0;
    std::uint64_t last_seq = 0;
    std::uint32_t max_model_len = 0;
    Mode mode = Mode::greedy;
  };
  [[nodiscard]] const std::optional<Session>& session() const { return session_; }
  [[nodiscard]] const Spec& spec() const { return spec_; }
  [[nodiscard]] const protocol::HelloReply& hello_reply() const { return hello_reply_; }
  /// The last STEP that was well formed.
  [[nodiscard]] const protocol::Step& step() const { return step_; }

 private:
  struct Slot {
    std::optional<std::uint32_t> generation;
    Range range;
  };

  FrameStatus route(Bytes body, bool drafter_restarting, Begun& begun);
  FrameStatus greet(Bytes body, Begun& begun);
  FrameStatus reset(Bytes body, Begun& begun);
  FrameStatus begin_step(Bytes body, Begun& begun);
  EntryStatus apply(const protocol::StepEntry& entry, std::uint32_t& reset_slots);
  void add_to_batch(std::size_t index, std::uint32_t first_row);
  void spread_results();
  void settle_entry(std::size_t batch_index, bool drafter_failed, Finished& finished);
  void count_refusal(protocol::Op op, FrameStatus status);

  Spec spec_;
  protocol::HelloReply hello_reply_;
  Counters* counters_;
  std::optional<Session> session_;
  std::array<Slot, kMaxSlots> slots_;

  // The step between `begin` and `finish`.
  protocol::Header request_;
  protocol::Step step_;
  protocol::StepReply reply_;
  Batch batch_;
  std::array<Entry, kMaxSlots> batch_entries_;
  /// Where each entry of the batch is in the step, which may also have refused ones.
  std::array<std::uint8_t, kMaxSlots> step_index_{};
};

}  // namespace dspark::worker
