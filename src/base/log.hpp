// Logging to standard error. A caller never waits for the output: lines are queued, and dropped if nobody reads them.
#pragma once

#include <fmt/format.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "dspark/log.hpp"

namespace dspark::log {

enum class Level { debug, info, warn, error, off };

std::string_view level_name();
/// Costs one plain load, so the hot path may ask.
bool is_debug();
void write(Level level, std::string_view line);
/// For another program's output: it skips the queue and gets no time. Unlike `write` it may wait, for 200 ms at most.
void pass_on(std::string text);
/// Waits, for a second at most, until the queued lines are out.
void flush();

template <typename... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::debug, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::info, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::warn, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void error(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::error, fmt::format(format, std::forward<Args>(args)...));
}

/// For lines that a peer or a drafter can cause at will: ten pass in ten seconds, and the next says how many did not.
class Limited {
 public:
  explicit constexpr Limited(Level level) : level_(level) {}

  template <typename... Args>
  void operator()(fmt::format_string<Args...> format, Args&&... args) {
    if (admit()) emit(fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  bool admit();
  void emit(std::string line);

  Level level_;
  std::atomic<std::int64_t> period_start_ms_{0};
  std::atomic<std::uint64_t> seen_in_period_{0};
  std::atomic<std::uint64_t> suppressed_{0};
};

}  // namespace dspark::log
