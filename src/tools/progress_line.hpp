#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "base/clock.hpp"

namespace dspark::tools {

/// One line on standard error that overwrites itself, if that is a terminal.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (next_ != kNever) std::ignore = std::fputs("\r\033[K", stderr);
  }

  template <typename... Args>
  void show(fmt::format_string<Args...> format, Args&&... args) {
    const Time now = Clock::now();
    if (now < next_) return;
    next_ = now + std::chrono::milliseconds{100};
    fmt::print(stderr, "\r\033[K{}\r", fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  Time next_ = ::isatty(STDERR_FILENO) == 1 ? Time{} : kNever;
};

}  // namespace dspark::tools
