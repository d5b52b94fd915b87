#pragma once

#include "client/row_shares.hpp"
#include "client/slots.hpp"
#include "protocol/step_reply.hpp"
#include "transport/client/link.hpp"

namespace dspark::client {

/// One round's bookkeeping: what to send for the asks, and what the reply means for each of them. No I/O and no clock.
///
/// A slot that is behind is sent its oldest missing rows first, in entries that only store. The entry that brings its
/// last rows asks for the drafts.
class PendingRound {
 public:
  struct Limits {
    std::uint32_t step_rows = 0;
    CatchUpBudget catch_up;
    /// Whether the worker can be told of released slots.
    bool may_release = false;
  };
  struct Settled {
    /// Why the reply cannot be trusted; empty if it can.
    std::string_view fault;
    bool any_drafted = false;
    bool any_served = false;
    bool any_failed = false;
    bool stale_generation = false;
    std::uint32_t catch_up_rows_refused = 0;
  };

  PendingRound(const ClientOptions& options, Slots& slots);

  /// Takes asks that have been checked. The round then ends with `settle` or `abandon`.
  /// The session's slots and window may be fewer than the client's. Asks beyond its slots are deferred.
  void open(std::span<const Ask> asks, std::uint32_t max_slots, std::uint32_t window);
  /// False if the windows of all the asks were dropped, and have had no row since. There is no STEP to make then.
  [[nodiscard]] bool has_rows() const;
  /// Whether some asks decode and none insists on its prompt, so that every row of a prompt keeps drafts waiting.
  [[nodiscard]] bool prompts_can_wait() const;
  /// The call is valid until the next round.
  transport::Call make_step(std::uint32_t session, std::uint64_t seq, const Limits& limits);
  /// For a session with deadlines, before that call is sent.
  void set_deadlines(Time now, Duration deadline, Duration decode_deadline, bool follows_slow_round = false);
  /// Whether that STEP has anything but decode entries, and how many rows those have.
  [[nodiscard]] bool is_bulk() const { return bulk_; }
  [[nodiscard]] std::uint32_t catch_up_rows() const { return catch_up_rows_; }

  /// With the body of an OK reply. If there is a fault, the round is still open.
  Settled settle(Bytes body);
  /// No ask gets drafts. Whether or not the worker took the STEP, it still has the rows that it had confirmed.
  void abandon(Outcome outcome);
  /// Before `abandon`, if the worker's answer leaves even that in doubt.
  void forget_synced();

  [[nodiscard]] const Round& round() const { return round_; }
  [[nodiscard]] const protocol::StepHead& step_head() const { return step_.head; }
  /// Nothing unless the round was settled.
  [[nodiscard]] std::optional<protocol::StepReplyHead> reply_head() const {
    return is_settled_ ? std::optional(reply_.head) : std::nullopt;
  }

 private:
  struct Plan {
    Ask ask;
    std::uint32_t generation = 0;
    /// The rows that the worker lacks, and whether it must first forget what it has.
    Range missing;
    bool restarts = false;
    /// It has rows, and a slot in the session.
    bool can_send = false;
    /// An ordinary decode entry. Any other is catching up.
    bool decodes = false;
    /// The part of them that the STEP carries, if it has an entry for this slot.
    std::optional<Range> sent = {};
  };

  void add_entry(Plan& plan, const RowShare& share, std::uint32_t session);
  [[nodiscard]] bool still_its_slot(const Plan& plan) const;
  Drafts settle_entry(const Plan& plan, Range sent, std::size_t entry, Settled& settled);

  /// With the session's window.
  Geometry geometry_;
  std::uint16_t step_flags_;
  Slots* slots_;
  // One of each for each ask.
  std::vector<Plan> plans_;
  std::vector<RowShare> shares_;
  std::vector<Drafts> drafts_;
  Round round_;
  bool is_settled_ = false;
  bool bulk_ = false;
  std::uint32_t catch_up_rows_ = 0;

  protocol::StepRequest step_;
  std::vector<std::byte> prefix_;
  std::vector<Bytes> pieces_;
  protocol::StepReply reply_;
};

}  // namespace dspark::client
