#pragma once

#include <atomic>
#include <cstddef>
#include <optional>
#include <vector>

namespace dspark {

/// A bounded, wait-free queue from one thread to one other.
template <typename T>
class SpscQueue {
 public:
  explicit SpscQueue(std::size_t capacity) : items_(capacity) {}

  /// False, with `item` untouched, if the queue is full.
  [[nodiscard]] bool push(T& item) {
    const std::size_t tail = tail_.load(std::memory_order_relaxed);
    if (tail - head_.load(std::memory_order_acquire) == items_.size()) return false;
    items_[tail % items_.size()] = std::move(item);
    tail_.store(tail + 1, std::memory_order_release);
    return true;
  }

  std::optional<T> pop() {
    const std::size_t head = head_.load(std::memory_order_relaxed);
    if (head == tail_.load(std::memory_order_acquire)) return {};
    std::optional<T> item = std::move(items_[head % items_.size()]);
    head_.store(head + 1, std::memory_order_release);
    return item;
  }

 private:
  std::vector<T> items_;
  std::atomic<std::size_t> head_{0};
  std::atomic<std::size_t> tail_{0};
};

}  // namespace dspark
