#include "base/fd.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <system_error>
#include <tuple>

namespace dspark {

Fd checked_fd(int fd, const char* what) {
  if (fd < 0) throw std::system_error(errno, std::generic_category(), what);
  return Fd(fd);
}

PipeEnds make_pipe() {
  std::array<int, 2> ends = {-1, -1};
  std::ignore = ::pipe2(ends.data(), O_CLOEXEC);
  return {checked_fd(ends[0], "pipe"), Fd(ends[1])};
}

void set_nonblocking(int fd) { ::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK); }

bool poll_until(std::span<pollfd> fds, Time deadline) {
  using namespace std::chrono_literals;
  for (;;) {
    const Time now = Clock::now();
    const Duration left = std::max(deadline, now) - now;
    const timespec timeout{left / 1s, (left % 1s).count()};
    const int ready = ::ppoll(fds.data(), fds.size(), deadline == kNever ? nullptr : &timeout, nullptr);
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

bool is_readable(int fd) {
  pollfd watched{fd, POLLIN, 0};
  return poll_until({&watched, 1}, Time{});
}

Event::Event() : fd_(checked_fd(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {}

void Event::signal() const { ::eventfd_write(fd(), 1); }

void Event::clear() const {
  eventfd_t count = 0;
  ::eventfd_read(fd(), &count);
}

bool Event::wait_until(Time deadline) const {
  pollfd watched{fd(), POLLIN, 0};
  return poll_until({&watched, 1}, deadline);
}

}  // namespace dspark
