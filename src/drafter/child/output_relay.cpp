#include "drafter/child/output_relay.hpp"

#include <array>
#include <vector>

#include "base/log.hpp"
#include "base/thread.hpp"

namespace dspark::child {

OutputRelay::OutputRelay(Fd output)
    : output_(std::move(output)), thread_(start_thread("dspark-output", [this] { run(); })) {}

void OutputRelay::run() const {
  // All that a pipe holds, so that one read after the stop misses nothing.
  std::vector<char> text(64 << 10);
  for (bool stopping = false; !stopping;) {
    std::array<pollfd, 2> fds = {{{stop_.fd(), POLLIN, 0}, {output_.get(), POLLIN, 0}}};
    poll_until(fds, kNever);
    stopping = fds[0].revents != 0;
    if (fds[1].revents == 0) continue;
    const ssize_t bytes = ::read(output_.get(), text.data(), text.size());
    if (bytes <= 0) return;
    log::pass_on({text.data(), static_cast<std::size_t>(bytes)});
  }
}

}  // namespace dspark::child
