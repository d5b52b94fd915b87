#pragma once

#include <functional>

#include "base/fd.hpp"
#include "base/thread.hpp"

namespace dspark {

/// Calls a function at a steady interval, on a thread of its own, while it lives.
class Ticker {
 public:
  Ticker(const char* thread_name, Duration interval, std::function<void()> tick)
      : thread_(start_thread(thread_name, [this, interval, tick = std::move(tick)] {
          while (!stop_.wait_until(Clock::now() + interval)) tick();
        })) {}
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;
  ~Ticker() { stop_.signal(); }

 private:
  Event stop_;
  std::jthread thread_;
};

}  // namespace dspark
