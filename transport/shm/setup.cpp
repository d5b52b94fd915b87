#include "transport/shm/setup.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <system_error>

#include "base/unix_socket.hpp"

namespace dspark::transport::shm {
namespace {

constexpr std::size_t kHeadBytes = 4096;
/// A decode round fits, so its sender does not wait. A larger ring would only leave the cache.
constexpr std::size_t kRequestRingBytes = 1 << 20;
constexpr std::size_t kReplyRingBytes = 64 << 10;
constexpr std::size_t kMemoryBytes = kHeadBytes + kRequestRingBytes + kReplyRingBytes;
static_assert(offsetof(Head, workers) == 512);

Mapping map_sealed(const Fd& file) {
  struct stat status {};
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0 ||
      static_cast<std::size_t>(status.st_size) < kMemoryBytes) {
    throw std::runtime_error("the shared memory is too small, or is not sealed");
  }
  return Mapping::of_file(file.get(), kMemoryBytes);
}

MutableBytes request_ring(const Mapping& memory) { return memory.bytes().subspan(kHeadBytes, kRequestRingBytes); }

Pipe make_pipe(Channel::End end, Cursor& clients, Cursor& workers, MutableBytes ring, const Socket& bell, int tcp_fd) {
  return end == Channel::End::client ? Pipe(clients, workers, ring, {bell.fd(), tcp_fd})
                                     : Pipe(workers, clients, ring, {tcp_fd, bell.fd()});
}

Fd make_datagram_socket() { return Fd(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)); }

/// Calls `call` (bind or connect) with the invitation's address. False, with errno set, if that failed.
bool attach(const Fd& socket, const Invitation& invitation, int (*call)(int, const sockaddr*, socklen_t)) {
  std::string name = "dsparkd-";
  for (const std::byte each : invitation.socket_name) name += fmt::format("{:02x}", std::to_integer<int>(each));
  sockaddr_un address{.sun_family = AF_UNIX};
  // The leading NUL makes it abstract: it belongs to the network namespace, and needs no folder in common.
  name.copy(&address.sun_path[1], name.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0;
}

/// The first end can only send.
std::pair<Fd, Fd> make_bell() {
  std::pair ends = make_socket_pair();
  ::shutdown(ends.first.get(), SHUT_RD);
  return ends;
}

}  // namespace

Channel::Channel(Files files, int tcp_fd, End end)
    : memory(map_sealed(files.memory)),
      request_bell(std::move(files.request_bell)),
      reply_bell(std::move(files.reply_bell)),
      requests(
          make_pipe(end, head().request_writer, head().request_reader, request_ring(memory), request_bell, tcp_fd)),
      replies(make_pipe(end, head().reply_reader, head().reply_writer, memory.bytes().last(kReplyRingBytes), reply_bell,
                        tcp_fd)) {}

void Channel::free_pages(bool keep_replies) const {
  const std::size_t from = keep_replies ? round_up(kHeadBytes, page_bytes()) : 0;
  const std::size_t bytes =
      keep_replies ? (kHeadBytes + kRequestRingBytes - from) / page_bytes() * page_bytes() : kMemoryBytes;
  ::madvise(&memory.bytes()[from], bytes, MADV_REMOVE);
}

Secret make_secret() {
  Secret secret;
  fill_with_random(secret);
  return secret;
}

Fd bind_invited_socket(const Invitation& invitation) {
  Fd socket = make_datagram_socket();
  if (!socket || !attach(socket, invitation, ::bind))
    throw std::system_error(errno, std::generic_category(), "binding a Unix socket");
  return socket;
}

std::optional<Files> receive_files(const Fd& socket, const Invitation& invitation) {
  Secret shown{};
  std::vector<Fd> fds = receive_with_fds(socket.get(), shown).fds;
  if (fds.size() != 3 || !secrets_equal(shown, invitation.clients)) return {};
  return Files{std::move(fds[0]), std::move(fds[1]), std::move(fds[2])};
}

Fd connect_to_invited_socket(const Invitation& invitation) {
  Fd socket = make_datagram_socket();
  if (!socket) throw std::runtime_error("shm:// needs a worker that may open Unix sockets");
  if (!attach(socket, invitation, ::connect))
    throw std::runtime_error("shm:// needs both ends on one machine, in one network namespace");
  return socket;
}

Files send_files(const Fd& socket, const Invitation& invitation) {
  Fd memory = make_memory_file("dspark-shm", kMemoryBytes);
  auto [request_bell, their_request_bell] = make_bell();
  auto [reply_bell, their_reply_bell] = make_bell();
  if (!send_with_fds(socket.get(), invitation.clients,
                     std::array{memory.get(), their_request_bell.get(), their_reply_bell.get()})) {
    throw std::system_error(errno, std::generic_category(), "sending the shared memory");
  }
  return {std::move(memory), std::move(request_bell), std::move(reply_bell)};
}

}  // namespace dspark::transport::shm
