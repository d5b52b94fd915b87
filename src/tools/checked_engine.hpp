#pragma once

#include <deque>
#include <stdexcept>

#include "base/clock.hpp"
#include "tools/remote.hpp"

namespace dspark::tools {

/// The worker sent something that is wrong. An outage never is.
class Corruption : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Tally {
  /// Drafted entries, and those of them that were compared with the hash of their window.
  std::uint64_t drafts = 0;
  std::uint64_t drafts_hashed = 0;
  /// Steps that had to be asked again because the worker was away, failed, or had lost rows.
  std::uint64_t outages = 0;
};

/// A client with its own record of what each window must hold. It rides out outages and checks what comes back.
class CheckedEngine {
 public:
  using Tokens = std::vector<std::int32_t>;

  CheckedEngine(const Remote& remote, bool expect_hash);

  /// Gives the endpoint in use.
  std::string connect() { return await_session(client_, remote_.timeout); }

  void admit(std::uint32_t slot);
  /// The same `text` and position give the same row.
  void write(std::uint32_t slot, Range positions, std::uint64_t text);
  /// Brings a request back with its anchor at `anchor_pos`, above 0, and writes what rows that needs.
  void resume(std::uint32_t slot, std::int64_t anchor_pos, std::uint64_t text);
  void release(std::uint32_t slot);
  [[nodiscard]] Range window(std::uint32_t slot) const { return windows_[slot].held; }

  /// Asks until each has been answered from its whole window, and gives the drafts of the last to be answered.
  /// Throws Corruption, or std::runtime_error if that takes longer than the timeout.
  Tokens step(std::vector<Ask> asks);

  void note(std::string action);
  /// The latest, oldest first.
  [[nodiscard]] const std::deque<std::string>& actions() const { return actions_; }
  [[nodiscard]] const Tally& tally() const { return tally_; }

 private:
  struct Window {
    Range held;
    /// What each row was made from, by position modulo the window.
    std::vector<std::uint64_t> row_seeds;
  };

  bool accept(const Ask& ask, const Drafts& drafts);
  void check_hash(const Ask& ask, const Drafts& drafts);
  void wait_to_retry(const Drafts& failure, Time give_up_at);
  std::uint64_t& row_seed(std::uint32_t slot, std::int64_t position);

  Remote remote_;
  bool expect_hash_;
  Client client_;
  std::vector<Window> windows_;
  std::vector<std::byte> scratch_row_;
  std::deque<std::string> actions_;
  Tally tally_;
  std::uint64_t steps_ = 0;
};

}  // namespace dspark::tools
