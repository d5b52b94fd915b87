// Who gets how many of a step's rows.
#pragma once

#include <span>

#include "client/pacer.hpp"

namespace dspark::client {

struct RowShare {
  /// The rows that the worker lacks.
  std::uint32_t missing = 0;
  /// An ordinary decode entry. Any other is catching up.
  bool decodes = false;
  /// Rounds since it was last served in full.
  std::uint32_t rounds_waiting = 0;
  std::uint32_t granted = 0;

  [[nodiscard]] bool complete() const { return granted == missing; }
};

/// Sets `granted`, so that they add up to at most `step_rows`. Allocates nothing.
///
/// Decode entries go first, so they keep drafting. Of those that catch up, the one that has waited longest always gets
/// some rows, so none starves. Then come those that can finish, so a short prompt does not wait behind a long one.
void share_rows(std::span<RowShare> shares, std::uint32_t step_rows, CatchUpBudget budget);

}  // namespace dspark::client
