#pragma once

#include <atomic>
#include <mutex>

#include "base/fd.hpp"
#include "base/log.hpp"
#include "dspark/faults.hpp"
#include "worker/sessions/state_machine.hpp"

namespace dspark::worker {

/// Applies faults before and after the state machine, which knows nothing of them.
class Injector {
 public:
  Injector(const Geometry& geometry, Faults faults) : faults_(std::move(faults)), scratch_(geometry) {}

  /// Any thread may call these two.
  void replace(Faults faults);
  void cut_delays_short() const { stopping_.signal(); }

  /// Called first for each request. Gives the size of the reply if it has written one.
  std::optional<std::size_t> refuse(const protocol::Header& request, const StateMachine& machine, MutableBytes reply);
  /// True if it did.
  [[nodiscard]] bool delay() const;
  /// Called with the reply to a well-formed STEP. Gives its new size, or nothing to drop the connection.
  std::optional<std::size_t> tamper(const StateMachine& machine, MutableBytes reply, std::size_t reply_bytes);

 private:
  void report_entries(const protocol::StepRequest& step) const;
  void override_entries(const StateMachine& machine, MutableBytes body);

  Faults faults_;
  protocol::StepReply scratch_;
  Event stopping_;
  /// The data thread takes the lock only when the flag says that there is something to fetch.
  std::atomic<bool> replaced_{false};
  std::mutex mutex_;
  Faults replacement_;
  log::Limited log_{log::Level::error};
};

}  // namespace dspark::worker
