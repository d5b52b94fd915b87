#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/log.hpp"
#include "base/ticker.hpp"

namespace dspark::ops {

/// Throws ConfigError if no status file could be written there.
void check_status_path(const std::string& path);

/// Keeps STATS, with the listeners, the process id and the time, in a file that is never seen half written.
class StatusFile {
 public:
  /// Throws ConfigError if the first write fails for any cause but a full disk, which must not keep a worker from
  /// coming back. A failed write leaves the last whole file in place.
  StatusFile(std::string path, const std::vector<std::string>& endpoints, std::function<std::string()> stats);

 private:
  /// 0 or an errno.
  [[nodiscard]] int write() const;
  void log_change(int error);

  std::string path_;
  std::vector<std::string> listeners_;
  std::function<std::string()> stats_;
  int last_error_ = 0;
  std::optional<Ticker> ticker_;
};

}  // namespace dspark::ops
