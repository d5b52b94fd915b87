#include "client/pacer.hpp"

#include <algorithm>

namespace dspark::client {
namespace {

/// Of the room that a round has.
constexpr double kWholeShare = 0.9, kPieceShare = 0.5;

double in_ns(Duration span) { return static_cast<double>(span.count()); }

}  // namespace

double Pacer::room_ns(Duration deadline) const { return std::max(in_ns(deadline) - fixed_ns_, in_ns(deadline) / 8); }

CatchUpBudget Pacer::budget(Duration deadline) const {
  const auto rows = [&](double share) {
    const double fitting = per_row_ns_ > 0 ? fixed_rows_ + share * room_ns(deadline) / per_row_ns_ : kMostRows;
    return static_cast<std::uint32_t>(std::clamp<double>(fitting, kSmallestPieceRows, welcome_rows_));
  };
  return {rows(kWholeShare), rows(kPieceShare)};
}

void Pacer::round_answered(std::uint32_t catch_up_rows, Duration took, Duration deadline) {
  const double took_ns = in_ns(took);
  if (catch_up_rows == 0) {
    fixed_ns_ += (took_ns - fixed_ns_) / (fixed_ns_ == 0 || fixed_rows_ > 0 ? 1 : 4);
    fixed_rows_ = 0;
    return;
  }
  // A round that was far from filling its room shows mostly noise, and so counts for little.
  const double rows_ns = std::max(took_ns - fixed_ns_, 0.0);
  const double filled = std::min(4 * std::max(rows_ns, catch_up_rows * per_row_ns_) / room_ns(deadline), 1.0);
  const double seen_ns = catch_up_rows > fixed_rows_ ? rows_ns / (catch_up_rows - fixed_rows_) : 0;
  // Pieces at most double from one round to the next.
  per_row_ns_ += filled * filled * (std::max(seen_ns, per_row_ns_ / 2) - per_row_ns_);
  fixed_ns_ = std::min(fixed_ns_, took_ns);
  if (catch_up_rows > kSmallestPieceRows) return;
  // No round can cost less. Without this, a large fixed time would pass for the rows' and keep the pieces small.
  fixed_ns_ = took_ns;
  fixed_rows_ = catch_up_rows;
}

void Pacer::rows_taken(std::uint32_t taken, std::uint32_t sent) {
  // Rows that a full worker turns away are sent again, so few more are offered than it last took.
  constexpr std::uint32_t kFewestOffered = 64;
  welcome_rows_ = taken < sent ? std::max(taken, kFewestOffered) : std::min(2 * welcome_rows_, kMostRows);
}

void Pacer::round_timed_out(std::uint32_t catch_up_rows, Duration deadline) {
  // The true cost is unknown, and another timeout costs more than a few small pieces: the next has a quarter the rows.
  if (catch_up_rows > 0) per_row_ns_ = std::max(per_row_ns_, 4 * kPieceShare * room_ns(deadline) / catch_up_rows);
}

}  // namespace dspark::client
