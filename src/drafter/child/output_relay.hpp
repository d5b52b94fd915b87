#pragma once

#include <thread>

#include "base/fd.hpp"

namespace dspark::child {

/// Passes what a child prints on to our standard error, and drops it if nobody reads that. Given our standard error
/// itself, the child would block on a full pipe, and fail on a closed one.
class OutputRelay {
 public:
  explicit OutputRelay(Fd output);
  OutputRelay(const OutputRelay&) = delete;
  OutputRelay& operator=(const OutputRelay&) = delete;
  /// Passes on what has been printed so far.
  ~OutputRelay() { stop_.signal(); }

 private:
  void run() const;

  Fd output_;
  Event stop_;
  std::jthread thread_;
};

}  // namespace dspark::child
