#include "transport/client/link.hpp"

namespace dspark::transport {
namespace {

template <typename Attempt, typename Wait>
Progress keep_at(Attempt attempt, Wait wait, const Deadline& deadline, Time spin_until) {
  for (;;) {
    // Read before the attempt, so that a thread that lost the CPU meanwhile looks once more before it gives up.
    const Time now = Clock::now();
    const Progress progress = attempt();
    if (progress != Progress::pending || now >= deadline.at) return progress;
    if (now >= spin_until && !wait()) return attempt();
  }
}

}  // namespace

bool Deadline::wait_for(pollfd wanted, int also) const {
  std::array<pollfd, 3> fds = {{{cancel_fd, POLLIN, 0}, wanted, {also, POLLIN, 0}}};
  return poll_until(fds, at) && fds[0].revents == 0;
}

std::size_t Call::message_bytes() const {
  std::size_t bytes = prefix.size();
  for (const Bytes piece : pieces) bytes += piece.size();
  return bytes;
}

Progress Link::finish_sending(const Deadline& deadline, Time spin_until) {
  // One system call could otherwise go on copying far beyond the deadline.
  constexpr std::size_t kBytesPerAttempt = std::size_t{4} << 20;
  return keep_at([this] { return send_some(kBytesPerAttempt); }, [&] { return wait_to_send(deadline); }, deadline,
                 spin_until);
}

Progress Link::finish_receiving(const Deadline& deadline, Time spin_until) {
  return keep_at([this] { return receive_some(); }, [&] { return wait_to_receive(deadline); }, deadline, spin_until);
}

Bytes Link::call(const Call& call, const Deadline& deadline, Time spin_until) {
  Progress progress = begin(call) ? Progress::done : finish_sending(deadline, spin_until);
  if (progress == Progress::done) progress = finish_receiving(deadline, spin_until);
  if (progress == Progress::done) return reply();
  throw std::runtime_error(progress == Progress::failed ? failure() : "no reply came in time");
}

}  // namespace dspark::transport
