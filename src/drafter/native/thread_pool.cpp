#include "drafter/native/thread_pool.hpp"

#include <fmt/format.h>
#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>
#include <system_error>

#include "base/clock.hpp"
#include "base/setting_error.hpp"
#include "base/thread.hpp"

namespace dspark::native {
namespace {

/// Longer than the gaps inside a step, far shorter than those between steps.
constexpr std::chrono::microseconds kSpinTime{300};

/// Waits for the value to differ from `old`, and returns what it is by then. Spins first, then sleeps.
std::int32_t await_change(const std::atomic<std::int32_t>& value, std::int32_t old) {
  constexpr int kPausesPerClockRead = 32;
  for (const Time deadline = Clock::now() + kSpinTime; Clock::now() < deadline;) {
    for (int pause = 0; pause < kPausesPerClockRead; ++pause) {
      if (const std::int32_t seen = value; seen != old) return seen;
      hwy::Pause();
    }
  }
  value.wait(old);
  return value;
}

/// x86 takes a hundred times longer over denormals, which a request's rows may be full of.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  static constexpr unsigned kDenormalsAreZero = 0x40;
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

ThreadPool::ThreadPool(unsigned threads) {
  try {
    for (std::size_t thread = 1; thread < threads; ++thread) {
      helpers_.push_back(start_thread("dspark-model", [this, thread] { help(thread); }));
    }
  } catch (const std::system_error& error) {
    stop();
    throw SettingError({"threads"}, fmt::format("cannot start {} threads ({}); use fewer", threads, error.what()));
  }
}

void ThreadPool::run_job(const Job& job) {
  if (job.tasks == 0) return;
  job_ = job;
  unfinished_ = static_cast<std::int32_t>(job.tasks);
  unclaimed_ = static_cast<std::int32_t>(job.tasks);
  if (job.tasks > 1) unclaimed_.notify_all();
  work(0);
  for (std::int32_t left = unfinished_; left != 0;) left = await_change(unfinished_, left);
}

void ThreadPool::work(std::size_t thread) {
  [[maybe_unused]] const FlushDenormals flush;
  for (std::int32_t left = unclaimed_; left > 0;) {
    // A count left over from an earlier job does no harm: if it matches, the claim is good for the current one.
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    job_.call(job_.body, job_.tasks - static_cast<std::size_t>(left), thread);
    if (--unfinished_ == 0) unfinished_.notify_one();
    left = unclaimed_;
  }
}

void ThreadPool::help(std::size_t thread) {
  while (await_change(unclaimed_, 0) != kStopping) work(thread);
}

void ThreadPool::stop() {
  unclaimed_ = kStopping;
  unclaimed_.notify_all();
  helpers_.clear();
}

}  // namespace dspark::native
