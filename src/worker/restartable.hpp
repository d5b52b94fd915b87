#pragma once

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

  /// Any thread may call these two. The second says why restarting no longer helps, and is empty until then.
  [[nodiscard]] virtual bool is_ready() = 0;
  [[nodiscard]] virtual std::string permanent_failure() = 0;

  /// From the data thread. `reason` is a literal.
  virtual void restart(const char* reason) = 0;
};

}  // namespace dspark::worker
