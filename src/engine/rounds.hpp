#pragma once

#include "engine/fitted_deadline.hpp"
#include "engine/policy.hpp"
#include "engine/proposals.hpp"
#include "engine/windows.hpp"

namespace dspark::engine {

/// Takes one round at a time to the worker, and hands what comes back to the proposals, the policy and the figures.
class Rounds {
 public:
  /// What becomes of a request's drafts.
  enum class Use {
    /// They are only compared with the target's tokens. Nobody waits for a round that has no others.
    probe,
    /// The policy chooses how many are verified.
    chosen,
    all,
  };
  struct Part {
    Pass pass;
    Use use = Use::chosen;
    /// Its prompt has only just come, so nothing is wrong if it is deferred.
    bool is_new = false;
  };
  struct Users {
    Windows& windows;
    Proposals& proposals;
    Policy& policy;
    EngineFigures& figures;
  };

  Rounds(Client& client, const EngineOptions& options, const Users& users);

  /// Makes way for the next round. It waits for the one in flight, except for a probe that is not `in_the_way`.
  /// False if that one is still in flight.
  bool prepare(bool in_the_way);
  void add(const Ask& ask, const Part& part);
  [[nodiscard]] std::size_t size() const { return asks_.size(); }
  /// `unasked` requests of the step would have liked drafts too.
  void begin(std::uint32_t unasked, std::uint32_t window);

  [[nodiscard]] bool is_awaited() const { return is_in_flight_ && is_awaited_; }
  void finish();
  /// The last round found no worker.
  bool take_absence() { return std::exchange(found_no_worker_, false); }

 private:
  bool take_if_ready();
  void take_reply(const Round& round, Duration time);
  void offer_drafts(std::uint32_t requests);

  Client* client_;
  Users users_;
  std::optional<FittedDeadline> deadline_;
  std::vector<Ask> asks_;
  std::vector<Part> parts_;
  std::uint32_t unasked_ = 0;
  std::uint32_t window_ = 0;
  bool is_in_flight_ = false;
  bool is_awaited_ = false;
  bool found_no_worker_ = false;
  /// Since before its rows were stored, which the engine waits for as well.
  Time began_;
  Duration host_time_{};
  /// One for each request that got drafts, and the index of its part.
  std::vector<Offer> offers_;
  std::vector<std::size_t> offered_parts_;
};

}  // namespace dspark::engine
