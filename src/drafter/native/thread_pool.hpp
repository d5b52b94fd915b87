#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <thread>
#include <vector>

#include "drafter/native/buffer.hpp"

namespace dspark::native {

/// Threads that share out numbered tasks. They spin across the gaps inside a step and sleep between steps.
///
/// `run` waits for tasks and not for threads, so a thread that is slow to wake delays nobody.
class ThreadPool {
 public:
  /// The caller of `run` is one of the `threads`. Throws ConfigError if the others cannot start.
  explicit ThreadPool(unsigned threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  [[nodiscard]] std::size_t size() const { return helpers_.size() + 1; }

  /// Calls `body(task, thread)` once for each task below `tasks`, starting them in order; `thread` is below `size()`.
  /// The body must not throw. Allocates nothing. One caller at a time.
  template <typename Body>
  void run(std::size_t tasks, const Body& body) {
    const auto call = [](const void* erased, std::size_t task, std::size_t thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    };
    run_job({call, &body, tasks});
  }

 private:
  struct Job {
    void (*call)(const void* body, std::size_t task, std::size_t thread) = nullptr;
    const void* body = nullptr;
    std::size_t tasks = 0;
  };
  static constexpr std::int32_t kStopping = -1;

  void run_job(const Job& job);
  void work(std::size_t thread);
  void help(std::size_t thread);
  void stop();

  /// Read only by a thread that holds an unfinished task, so it is never read while it changes.
  Job job_;
  alignas(kCacheLineBytes) std::atomic<std::int32_t> unclaimed_ = 0;
  alignas(kCacheLineBytes) std::atomic<std::int32_t> unfinished_ = 0;
  std::vector<std::jthread> helpers_;
};

}  // namespace dspark::native
