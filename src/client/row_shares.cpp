#include "client/row_shares.hpp"

#include <algorithm>
#include <array>
#include <tuple>

#include "dspark/spec.hpp"

namespace dspark::client {
namespace {

bool waited_longer(const RowShare* a, const RowShare* b) {
  return std::tuple(b->rounds_waiting, a->missing, a) < std::tuple(a->rounds_waiting, b->missing, b);
}

bool is_shorter(const RowShare* a, const RowShare* b) { return std::pair(a->missing, a) < std::pair(b->missing, b); }

void share_catch_up(std::span<RowShare*> behind, CatchUpBudget budget) {
  std::uint32_t used = 0;
  const auto grant = [&](RowShare* share, std::uint32_t rows) {
    rows = std::min(rows, share->missing - share->granted);
    share->granted += rows;
    used += rows;
  };
  RowShare* const first = *std::ranges::min_element(behind, waited_longer);
  const std::uint32_t half_a_piece = std::max(budget.piece_rows / 2, std::min(budget.piece_rows, kSmallestPieceRows));
  grant(first, first->missing <= budget.whole_rows ? first->missing : half_a_piece);

  std::ranges::sort(behind, is_shorter);
  for (RowShare* share : behind) {
    if (used + share->missing - share->granted <= budget.whole_rows) grant(share, share->missing);
  }
  std::ranges::sort(behind, waited_longer);
  for (RowShare* share : behind) grant(share, budget.piece_rows - std::min(used, budget.piece_rows));
}

}  // namespace

void share_rows(std::span<RowShare> shares, std::uint32_t step_rows, CatchUpBudget budget) {
  std::array<RowShare*, kMaxExtendedSlots> behind;  // NOLINT(*-member-init): filled as far as it is read
  std::size_t behind_count = 0;
  std::uint32_t reserved = 0;
  for (RowShare& share : shares) {
    share.granted = 0;
    if (share.decodes || share.missing == 0) continue;
    behind[behind_count++] = &share;
    reserved = std::max(reserved, std::min({share.missing, kSmallestPieceRows, step_rows}));
  }
  for (RowShare& share : shares) {
    if (share.decodes && share.missing <= step_rows - reserved) step_rows -= share.granted = share.missing;
  }
  if (behind_count == 0) return;
  share_catch_up(std::span(behind).first(behind_count),
                 {std::min(budget.whole_rows, step_rows), std::min(budget.piece_rows, step_rows)});
}

}  // namespace dspark::client
