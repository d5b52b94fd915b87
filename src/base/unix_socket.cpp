#include "base/unix_socket.hpp"

#include <sys/socket.h>

namespace dspark {

std::pair<Fd, Fd> make_socket_pair() {
  std::array<int, 2> ends = {-1, -1};
  ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  return {checked_fd(ends[0], "socketpair"), Fd(ends[1])};
}

bool send_with_fds(int socket, Bytes bytes, std::span<const int> fds) {
  iovec data{const_cast<std::byte*>(bytes.data()), bytes.size()};
  std::vector<std::byte> rights(CMSG_SPACE(fds.size_bytes()));
  store(rights, 0, cmsghdr{CMSG_LEN(fds.size_bytes()), SOL_SOCKET, SCM_RIGHTS});
  copy_bytes(std::as_bytes(fds), MutableBytes(rights).subspan(CMSG_LEN(0)));
  const msghdr message{nullptr, 0, &data, 1, rights.data(), fds.empty() ? 0 : rights.size(), 0};
  return ::sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == std::ssize(bytes);
}

ReceivedWithFds receive_with_fds(int socket, MutableBytes into) {
  constexpr std::size_t kMaxFds = 8;
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(kMaxFds * sizeof(int))> rights{};
  iovec data{into.data(), into.size()};
  msghdr message{nullptr, 0, &data, 1, rights.data(), rights.size(), 0};
  const ssize_t bytes = ::recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  if (bytes < 0) return {};
  ReceivedWithFds received{static_cast<std::size_t>(bytes), {}};
  const auto header = load<cmsghdr>(rights);
  for (std::size_t at = CMSG_LEN(0); header.cmsg_type == SCM_RIGHTS && at < header.cmsg_len; at += sizeof(int)) {
    received.fds.emplace_back(load<int>(rights, at));
  }
  return received;
}

}  // namespace dspark
