// Two floors for a step of the native drafter, on the same threads: fetching its weights while computing nothing, and
// doing its float32 multiply-adds while fetching nothing.
//
//   native_floors THREADS ONCE_BYTES MARKOV_BYTES POSITIONS
//
// Answers each line on standard input with the milliseconds that it took. `read` reads ONCE_BYTES once and MARKOV_BYTES
// once per position; `multiply COUNT` does so many multiply-adds.
#include <cstring>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/clock.hpp"
#include "drafter/native/buffer.hpp"
#include "drafter/native/thread_pool.hpp"
#include "multiply_adds.hpp"

namespace dspark::native {
namespace {

class Region {
 public:
  explicit Region(std::size_t bytes) : memory_(bytes), lines_(bytes / kCacheLineBytes) {
    // Untouched pages would all be the kernel's one page of zeros.
    std::memset(memory_.data(), 1, bytes);
  }

  /// One load per cache line fetches everything at the least cost. Each thread reads at `streams` places at once.
  void read(ThreadPool& pool, std::size_t streams) const {
    const std::size_t tasks = 16 * pool.size();
    const std::size_t stream_bytes = lines_ / tasks / streams * kCacheLineBytes;
    pool.run(tasks, [&](std::size_t task, std::size_t /*thread*/) {
      const volatile std::byte* start = memory_.data() + task * streams * stream_bytes;
      for (std::size_t offset = 0; offset < stream_bytes; offset += kCacheLineBytes) {
        for (std::size_t stream = 0; stream < streams; ++stream) {
          [[maybe_unused]] const std::byte fetched = start[stream * stream_bytes + offset];
        }
      }
    });
  }

 private:
  Buffer memory_;
  std::size_t lines_;
};

Duration time_multiply_adds(ThreadPool& pool, std::size_t count) {
  const std::size_t tasks = 16 * pool.size();
  const Time start = Clock::now();
  pool.run(tasks, [&](std::size_t /*task*/, std::size_t /*thread*/) { multiply_adds(count / tasks, 1); });
  return Clock::now() - start;
}

void serve(const std::vector<std::string>& arguments) {
  ThreadPool pool(static_cast<unsigned>(std::stoul(arguments[0])));
  const Region once(std::stoul(arguments[1]));
  const Region markov(std::stoul(arguments[2]));
  const std::size_t positions = std::stoul(arguments[3]);
  const auto time_read = [&](std::size_t streams) {
    const Time start = Clock::now();
    once.read(pool, streams);
    for (std::size_t position = 0; position < positions; ++position) markov.read(pool, streams);
    return Clock::now() - start;
  };

  // CPUs differ in how many streams they like, and a floor should be the best of them.
  std::size_t best_streams = 1;
  Duration best = Duration::max();
  for (const std::size_t streams : {1U, 2U, 4U, 8U, 1U, 2U, 4U, 8U}) {
    if (const Duration taken = time_read(streams); taken < best) {
      best = taken;
      best_streams = streams;
    }
  }
  for (std::string word; std::cin >> word;) {
    std::size_t count = 0;
    if (word != "read" && !(word == "multiply" && std::cin >> count)) throw std::invalid_argument("unknown: " + word);
    const Duration taken = word == "read" ? time_read(best_streams) : time_multiply_adds(pool, count);
    std::cout << static_cast<double>(whole_us(taken)) / 1000 << std::endl;
  }
}

}  // namespace
}  // namespace dspark::native

int main(int argc, char** argv) try {
  if (argc != 5) throw std::invalid_argument("usage: native_floors THREADS ONCE_BYTES MARKOV_BYTES POSITIONS");
  dspark::native::serve({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
