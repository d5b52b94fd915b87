#pragma once

#include <poll.h>
#include <unistd.h>

#include <span>
#include <utility>

#include "base/clock.hpp"

namespace dspark {

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) ::close(fd_);
  }

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Takes a new descriptor, or throws std::system_error for `what` if the call that made it failed.
Fd checked_fd(int fd, const char* what);

struct PipeEnds {
  Fd read;
  Fd write;
};
/// Throws std::system_error.
PipeEnds make_pipe();

void set_nonblocking(int fd);

/// Sleeps until one of `fds` is ready (true) or until the deadline.
bool poll_until(std::span<pollfd> fds, Time deadline);

/// Does not wait.
bool is_readable(int fd);

/// Lets any thread wake one that sleeps on descriptors.
class Event {
 public:
  Event();

  void signal() const;
  void clear() const;
  /// True if it is or becomes signalled. Does not clear it.
  [[nodiscard]] bool wait_until(Time deadline) const;
  [[nodiscard]] int fd() const { return fd_.get(); }

 private:
  Fd fd_;
};

}  // namespace dspark
