#include "base/log.hpp"

#include <spdlog/async_logger.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/details/thread_pool.h>
#include <spdlog/sinks/base_sink.h>

#include <algorithm>
#include <climits>
#include <mutex>

#include "base/fd.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "dspark/error.hpp"

namespace dspark::log {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kQueuedLines = 256;
constexpr std::array<std::string_view, 5> kLevelNames = {"debug", "info", "warn", "error", "off"};
constexpr std::array kSpdlogLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                      spdlog::level::err, spdlog::level::off};

std::atomic<Level> current_level{Level::info};

/// Unlike spdlog's own sinks it gives up on a full pipe, which would otherwise hang the process at exit.
class StderrSink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  void write(std::string_view text) {
    const std::lock_guard lock(writing_);
    while (!text.empty()) {
      pollfd out{STDERR_FILENO, POLLOUT, 0};
      stuck_ = !poll_until({&out, 1}, Clock::now() + (stuck_ ? 0ms : 200ms));
      if (stuck_) return;
      const ssize_t written = ::write(STDERR_FILENO, text.data(), std::min<std::size_t>(text.size(), PIPE_BUF));
      if (written <= 0) return;
      text.remove_prefix(static_cast<std::size_t>(written));
    }
  }

  Event flushed;

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    write({line.data(), line.size()});
  }
  void flush_() override { flushed.signal(); }

  /// Held from `poll` to `write`, so that no other thread fills the pipe in between.
  std::mutex writing_;
  bool stuck_ = false;
};

struct Output {
  Output() {
    const SignalsBlocked for_the_new_thread;
    pool = std::make_shared<spdlog::details::thread_pool>(kQueuedLines, 1);
    logger = std::make_shared<spdlog::async_logger>("", sink, pool, spdlog::async_overflow_policy::overrun_oldest);
    logger->set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %l: %v", spdlog::pattern_time_type::utc);
    logger->set_level(spdlog::level::debug);
  }

  std::shared_ptr<StderrSink> sink = std::make_shared<StderrSink>();
  std::shared_ptr<spdlog::details::thread_pool> pool;
  std::shared_ptr<spdlog::async_logger> logger;
};

/// Never destroyed: other threads may log during exit, and a forked child has no thread to join.
Output& output() {
  static auto* const instance = new Output;
  return *instance;
}

}  // namespace

std::string_view level_name() { return kLevelNames.at(static_cast<std::size_t>(current_level.load())); }

bool is_debug() { return current_level.load(std::memory_order_relaxed) == Level::debug; }

void write(Level level, std::string_view line) {
  if (level < current_level) return;
  // Indented, a quoted line cannot pass for one of the log's own.
  const std::string safe = terminal_safe(line, "  ");
  output().logger->log(kSpdlogLevels.at(static_cast<std::size_t>(level)), spdlog::string_view_t{safe});
}

void pass_on(std::string text) {
  // A progress bar redraws itself after a carriage return, which could as well hide a line.
  std::ranges::replace(text, '\r', '\n');
  output().sink->write(terminal_safe(text));
}

void flush() {
  output().sink->flushed.clear();
  output().logger->flush();
  std::ignore = output().sink->flushed.wait_until(Clock::now() + 1s);
}

bool Limited::admit() {
  constexpr std::int64_t kPeriodMs = 10'000;
  constexpr std::uint64_t kLinesPerPeriod = 10;
  const std::int64_t now_ms = whole_ms(Clock::now().time_since_epoch());
  if (now_ms - period_start_ms_ >= kPeriodMs) {
    period_start_ms_ = now_ms;
    seen_in_period_ = 0;
  }
  if (seen_in_period_++ < kLinesPerPeriod) return true;
  ++suppressed_;
  return false;
}

void Limited::emit(std::string line) {
  if (const std::uint64_t count = suppressed_.exchange(0)) line += fmt::format(" ({} similar lines left out)", count);
  write(level_, line);
}

}  // namespace dspark::log

void dspark::set_log_level(std::string_view level) {
  const auto* found = std::ranges::find(log::kLevelNames, level);
  if (found == log::kLevelNames.end()) {
    throw ConfigError(fmt::format("'{}' is not a log level; use debug, info, warn, error or off", printable(level)));
  }
  log::current_level = static_cast<log::Level>(found - log::kLevelNames.begin());
}
