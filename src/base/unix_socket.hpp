// Messages over a Unix socket that carry descriptors.
#pragma once

#include <vector>

#include "base/bytes.hpp"
#include "base/fd.hpp"

namespace dspark {

/// Two connected stream sockets. Throws std::system_error.
std::pair<Fd, Fd> make_socket_pair();

/// Does not wait. False unless all of it was sent.
bool send_with_fds(int socket, Bytes bytes, std::span<const int> fds);

struct ReceivedWithFds {
  /// 0 if nothing came.
  std::size_t bytes = 0;
  /// At most 8.
  std::vector<Fd> fds;
};
/// Waits unless the socket is non-blocking.
ReceivedWithFds receive_with_fds(int socket, MutableBytes into);

}  // namespace dspark
