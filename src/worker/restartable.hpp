#pragma once

#include <cstdint>
#include <string>

namespace dspark::worker {

/// What a Drafter also is if it can be replaced while the worker runs, as a child process can. It times its own calls,
/// and restarts itself when one hangs.
class Restartable {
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
  /// Whether `incarnation` would give a new value. Unlike that call, it does not ask for an unloaded drafter back.
  [[nodiscard]] virtual bool has_restarted() const = 0;
  /// `reason` is a literal.
  virtual void restart(const char* reason) = 0;
};

}  // namespace dspark::worker
