#pragma once

#include <atomic>
#include <thread>

#include "base/bytes.hpp"

namespace dspark {

/// Takes the page faults of some memory on a thread of its own, from the start on, before another thread writes there.
class Prefaulter {
 public:
  /// How far ahead of its writes a user should keep it: two steps of 8,192 rows of 8 KiB.
  static constexpr std::size_t kLeadBytes = std::size_t{128} << 20;

  /// The memory must outlive it.
  explicit Prefaulter(MutableBytes memory);
  Prefaulter(const Prefaulter&) = delete;
  Prefaulter& operator=(const Prefaulter&) = delete;
  ~Prefaulter();

  /// Returns at once.
  void commit_first(std::size_t bytes);

 private:
  void run(const std::stop_token& stop);

  MutableBytes memory_;
  std::atomic<std::size_t> wanted_bytes_{0};
  std::jthread thread_;
};

}  // namespace dspark
