#pragma once

#include "client/slots.hpp"
#include "protocol/step_reply.hpp"
#include "transport/client/link.hpp"

namespace dspark::client {

/// One round's bookkeeping: what to send for the asks, and what the reply means for each of them. No I/O and no clock.
class PendingRound {
 public:
  struct Settled {
    /// Why the reply cannot be trusted; empty if it can.
    std::string_view fault;
    bool any_drafted = false;
    bool any_failed = false;
    bool stale_generation = false;
  };

  PendingRound(const ClientOptions& options, Slots& slots);

  /// Takes asks that have been checked. The round then ends with `settle` or `abandon`.
  void open(std::span<const Ask> asks);
  /// Fits what it can into `row_limit`, which is at least a window. The call is valid until the next round.
  transport::Call make_step(std::uint32_t session, std::uint64_t seq, std::uint32_t row_limit);
  /// Whether that STEP prefills or resyncs.
  [[nodiscard]] bool is_bulk() const { return bulk_; }

  /// With the body of an OK reply. If there is a fault, the round is still open.
  Settled settle(Bytes body);
  /// No ask gets drafts, and every slot concerned is dirty.
  void abandon(Outcome outcome);

  [[nodiscard]] const Round& round() const { return round_; }

 private:
  struct Plan {
    Ask ask;
    std::uint32_t generation = 0;
    /// The rows to send, and whether they are the whole window under NEW_GEN.
    Range rows;
    bool whole = false;
    bool sent = false;
  };

  void choose_plans(std::uint32_t row_limit);
  void add_entry(const Plan& plan);
  [[nodiscard]] bool still_its_slot(const Plan& plan) const;
  Drafts settle_entry(const Plan& plan, std::size_t entry, Settled& settled);

  Geometry geometry_;
  std::uint16_t step_flags_;
  Slots* slots_;
  std::vector<Plan> plans_;
  std::vector<Drafts> drafts_;
  Round round_;
  bool bulk_ = false;

  protocol::Step step_;
  std::array<std::byte, protocol::kMaxStepPrefixBytes> prefix_{};
  std::array<Bytes, kMaxSlots> pieces_;
  protocol::StepReply reply_;
};

}  // namespace dspark::client
