#pragma once

#include "client/background.hpp"
#include "client/pending_round.hpp"
#include "client/recovery.hpp"
#include "client/spin_policy.hpp"

namespace dspark::client {

/// Takes rounds over the link: their deadlines, and what each failure calls for. `begin` and `poll` neither
/// block nor read the clock, so a simulator can run rounds on a fake one.
class Driver {
 public:
  Driver(const ClientOptions& options, Slots& slots, Background& background);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver();

  void set_deadlines(Duration deadline, Duration bulk_deadline);
  /// Picks up a new link, and lets go of one that the worker has closed. True if there is one.
  bool refresh_link(Time now);
  /// Waits, if the reply to a round that missed its deadline is still to come.
  void await_late_reply(Time deadline);

  /// With `hand_off`, the background thread sends. Without, `wait` does.
  void begin(std::span<const Ask> asks, Time now, bool hand_off, Duration host_time = {});
  const Round* poll(Time now);
  const Round& wait();

  std::optional<std::string> fetch_stats();

  /// True if it has given up its link for one with projected rows.
  bool prefer_projection();
  /// Between rounds, it takes the session's projection as the caller's.
  const std::shared_ptr<const FetchedProjection>& follow_projection();
  /// The drafter's and the Markov head's, of the last worker that gave a session.
  [[nodiscard]] const std::optional<std::pair<Identity, Identity>>& identities() const { return identities_; }
  [[nodiscard]] std::string_view last_failure() const { return last_failure_; }

 private:
  enum class State { idle, to_send, in_flight, replied, finished };

  using Finish = transport::Progress (transport::Link::*)(const transport::Deadline&, Time);

  /// Nothing if the caller interrupts it.
  std::optional<transport::Progress> keep_at(Finish finish, Time due);
  void require_round(bool wanted) const;
  void take_session();
  /// The same, but it lets go of a link that the worker has closed. True if there is one.
  bool take_live_session(Time now);
  void park_session();
  /// For a message without a body. Gives the body of an OK reply.
  std::optional<Bytes> call(protocol::Op op, Duration timeout);
  void reconnect_if_projection_is_wanted();
  void conclude(transport::Progress progress, Time now);
  void report_if_slow(Time now);
  void send_step(Time now, bool hand_off);
  void miss_deadline(Time now);
  void read_reply(Duration waited);
  void fail_round(Outcome outcome);
  void move_on(std::string_view why);
  void drop_link(std::string_view why, bool by_peer = false);
  [[nodiscard]] Duration round_deadline() const { return pending_.is_bulk() ? bulk_deadline_ : deadline_; }
  const Round& collect();

  Mode mode_;
  Geometry geometry_;
  SpinPolicy spin_;
  Duration connect_timeout_;
  std::function<bool()> is_interrupted_;
  Duration deadline_{};
  Duration bulk_deadline_{};
  Slots* slots_;
  Background* background_;
  PendingRound pending_;
  Pacer pacer_;
  Recovery recovery_;
  /// It has a link only during a call or a round. Between them, the background keeps the session.
  Session session_;
  bool has_parked_ = false;
  std::optional<std::pair<Identity, Identity>> identities_;
  bool prefers_projection_ = false;
  /// What the rows in the slots went through. No round is sent while the session has another.
  std::shared_ptr<const FetchedProjection> projection_;
  State state_ = State::idle;
  /// What the round's catch-up rows were cut to fit.
  Duration catch_up_time_{};
  Time began_;
  Time due_;
  /// What the caller spent on the round before it began, and how long the request then lay unsent.
  Duration host_time_{};
  Duration unsent_time_{};
  /// The reply had not come by then. A caller that collects it late does not make the round slow.
  Time unanswered_at_;
  bool was_slow_ = false;
  std::string_view last_failure_;
};

}  // namespace dspark::client
