#pragma once

#include <cstdint>
#include <string>

#include "dspark/export.hpp"

namespace dspark {

/// How the worker follows a drafter that can be replaced while it runs, as a child process can. Such a drafter times
/// its own calls, and restarts itself when one hangs.
class DSPARK_EXPORT Restartable {
 public:
  Restartable() = default;
  Restartable(const Restartable&) = delete;
  Restartable& operator=(const Restartable&) = delete;
  virtual ~Restartable() = default;

  // For any thread.
  [[nodiscard]] virtual bool is_ready() = 0;
  /// Why restarting no longer helps. Empty until then.
  [[nodiscard]] virtual std::string permanent_failure() = 0;
  /// Those after a fault, so no reloads.
  [[nodiscard]] virtual std::uint64_t restart_count() const = 0;

  // For the data thread.
  /// Asked before each HELLO and STEP. 0 while it is restarting, which makes the worker answer INTERNAL. A new value
  /// means that it has forgotten every slot and the session.
  [[nodiscard]] virtual std::uint64_t incarnation() = 0;
  /// Whether `incarnation` would give a new value. Unlike that call, it does not ask for an unloaded drafter back.
  [[nodiscard]] virtual bool has_restarted() const = 0;
  /// `reason` is a literal.
  virtual void restart(const char* reason) = 0;
};

}  // namespace dspark
