#include "drafter/native/thread_pool.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <latch>
#include <string>
#include <vector>

#include "base/clock.hpp"

namespace dspark::native {
namespace {

constexpr unsigned kThreads = 4;

/// Ends only if every thread takes part. Returns the kernel's id of each.
std::vector<pid_t> meet(ThreadPool& pool) {
  std::vector<pid_t> ids(pool.size());
  std::latch all_here(static_cast<std::ptrdiff_t>(pool.size()));
  pool.run(pool.size(), [&](std::size_t /*task*/, std::size_t thread) {
    ids[thread] = gettid();
    all_here.arrive_and_wait();
  });
  return ids;
}

bool falls_asleep(pid_t thread) {
  for (const Time deadline = Clock::now() + std::chrono::seconds(10); Clock::now() < deadline;) {
    std::string status;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), status);
    if (status.find(") S ") != std::string::npos) return true;
    std::this_thread::yield();
  }
  return false;
}

TEST(ThreadPool, RunsEveryTaskOfEveryJobOnce) {
  ThreadPool pool(kThreads);
  for (std::size_t job = 0; job < 5000; ++job) {
    std::vector<std::size_t> runs(job % 13);
    pool.run(runs.size(), [&](std::size_t task, std::size_t /*thread*/) { ++runs[task]; });
    ASSERT_EQ(runs, std::vector<std::size_t>(job % 13, 1));
  }
}

TEST(ThreadPool, IdleThreadsSleepAndWakeForTheNextJob) {
  ThreadPool pool(kThreads);
  const std::vector<pid_t> ids = meet(pool);
  EXPECT_EQ(ids.front(), gettid());
  EXPECT_TRUE(std::all_of(ids.begin() + 1, ids.end(), falls_asleep));
  EXPECT_EQ(meet(pool), ids);
}

}  // namespace
}  // namespace dspark::native
