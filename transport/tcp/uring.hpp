#pragma once

#include <memory>
#include <optional>

#include "base/bytes.hpp"

struct io_uring;

namespace dspark::transport {

/// The data thread's io_uring.
class Uring {
 public:
  /// One send or receive at a time. It must stay in place while it is in flight.
  struct Operation {
    bool in_flight = false;
    /// Bytes moved or a negated errno, from its completion until the owner takes it.
    std::optional<int> result;
  };

  /// Throws std::runtime_error where the build or the kernel lacks io_uring, or the kernel forbids it.
  explicit Uring(unsigned max_operations);

  void queue_receive(Operation& operation, int socket, MutableBytes into);
  void queue_send(Operation& operation, int socket, Bytes bytes);
  /// Submits what is queued and records what has completed. Makes no system call if there is neither.
  void turn();
  /// Readable when something has completed.
  [[nodiscard]] int fd() const;

 private:
  struct Close {
    void operator()(io_uring* ring) const;
  };
  std::unique_ptr<io_uring, Close> ring_;
};

}  // namespace dspark::transport
