// How the two ends of shm:// come to share memory. docs/protocol.md has the bytes.
//
// The client greets the TCP port as for any scheme, so that `allow` and the key apply, and names an abstract Unix
// socket that it holds. The worker makes fresh memory and sends it there. Every local user can see and reach such a
// socket, so each end also shows a secret that it got over TCP.
//
// The worker is woken through the TCP socket, and reads no Unix socket. A peer could put descriptors into one, and
// closing those can block for as long as that peer likes.
#pragma once

#include "base/memory.hpp"
#include "transport/shm/pipe.hpp"
#include "transport/wire/socket.hpp"

namespace dspark::transport::shm {

using Secret = std::array<std::byte, 16>;

/// In the text field of the client's ofl hello.
struct Invitation {
  Secret socket_name{};
  /// The worker sends it back with the memory.
  Secret clients{};
};

/// At the start of the memory.
struct Head {
  Cursor request_writer;
  Cursor request_reader;
  Cursor reply_writer;
  Cursor reply_reader;
  /// The client copies it here from the worker's ofl grant.
  Secret workers;
};

/// The files that the worker sends, in this order. The bells wake the client.
struct Files {
  Fd memory;
  Fd request_bell;
  Fd reply_bell;
};

/// One end's view of the memory.
struct Channel {
  enum class End { client, worker };
  /// Throws std::runtime_error if the memory is too small, or could shrink. `tcp_fd` must outlive its use.
  Channel(Files files, int tcp_fd, End end);

  [[nodiscard]] Head& head() const { return *reinterpret_cast<Head*>(memory.bytes().data()); }
  /// Gives pages back, although the other end may keep the memory. A client may still be reading its last reply.
  void free_pages(bool keep_replies) const;

  Mapping memory;
  Socket request_bell;
  Socket reply_bell;
  Pipe requests;
  Pipe replies;
};

Secret make_secret();

/// The client's socket. Throws std::system_error.
Fd bind_invited_socket(const Invitation& invitation);
/// Takes one message from it, and gives its files if it is the worker's.
std::optional<Files> receive_files(const Fd& socket, const Invitation& invitation);

/// The worker's socket for one client. Throws std::runtime_error.
Fd connect_to_invited_socket(const Invitation& invitation);
/// Makes the files, sends the client its own, and gives the rest. Throws std::runtime_error.
Files send_files(const Fd& socket, const Invitation& invitation);

}  // namespace dspark::transport::shm
