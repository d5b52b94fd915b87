#pragma once

#include "client/background.hpp"
#include "client/breaker.hpp"
#include "client/pending_round.hpp"

namespace dspark::client {

/// Takes rounds over the link: deadlines, what each failure calls for, and the breaker. Only `wait` and `fetch_stats`
/// block or read the clock, so a simulator can run the rest on a fake one.
class Driver {
 public:
  Driver(const ClientOptions& options, Slots& slots, Background& background);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  ~Driver();

  void set_deadlines(Duration deadline, Duration bulk_deadline);
  /// Picks up a new link, and lets go of one that the worker has closed. True if there is one.
  bool refresh_link();

  /// With `hand_off`, the background thread sends. Without, `wait` does.
  void begin(std::span<const Ask> asks, Time now, bool hand_off);
  const Round* poll(Time now);
  const Round& wait();

  std::optional<std::string> fetch_stats();
  [[nodiscard]] std::string_view last_failure() const { return last_failure_; }

 private:
  enum class State { idle, to_send, in_flight, replied, finished };

  void require_round(bool wanted) const;
  void adopt_new_session();
  void conclude(transport::Progress progress);
  void read_reply();
  void fail_round(Outcome outcome);
  void drop_link(std::string_view why);
  const Round& collect();

  Mode mode_;
  Duration spin_;
  Duration deadline_{};
  Duration bulk_deadline_{};
  Slots* slots_;
  Background* background_;
  PendingRound pending_;
  Breaker breaker_;
  Session session_;
  State state_ = State::idle;
  Time due_;
  std::string_view last_failure_;
};

}  // namespace dspark::client
