#pragma once

#include <sys/types.h>

#include <optional>
#include <vector>

#include "transport/shm/setup.hpp"

namespace dspark::transport::shm {

/// Sends each client its files, and bounds what clients can leave unread.
///
/// A message cannot be taken back. Until it is read, its descriptors count against the worker's `ulimit -n`, and past
/// that limit the worker could send none, even to a child drafter. So there is a budget, and each local user may take
/// only half of what the others leave of it. A user who never reads shuts out nobody else.
class Courier {
 public:
  /// Makes the files, sends the peer of `tcp_socket` its own, and gives the rest. Throws std::runtime_error.
  Files share_files(const Socket& tcp_socket, const Invitation& invitation);
  /// Forgets the messages that have been read, or dropped with their socket.
  void forget_delivered();

 private:
  struct Unread {
    /// Nothing if the kernel cannot tell. Such peers share one part of the budget.
    std::optional<uid_t> user;
    /// It has sent only this message.
    Fd socket;
  };
  std::vector<Unread> unread_;
};

}  // namespace dspark::transport::shm
