#include "transport/shm/setup.hpp"

#include <fcntl.h>
#include <fmt/format.h>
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

Pipe make_pipe(bool writes, Cursor& writer, Cursor& reader, MutableBytes ring, Fd bell) {
  return {writes ? writer : reader, writes ? reader : writer, ring, std::move(bell)};
}

/// A datagram socket, on which `attach` (bind or connect) has been called with the invitation's address. None, with
/// errno set, if that failed.
Fd attached_socket(const Invitation& invitation, int (*attach)(int, const sockaddr*, socklen_t)) {
  std::string name = "dsparkd-";
  for (const std::byte each : invitation.socket_name) name += fmt::format("{:02x}", std::to_integer<int>(each));
  sockaddr_un address{.sun_family = AF_UNIX};
  // The leading NUL makes it abstract: it belongs to the network namespace, and needs no folder in common.
  name.copy(&address.sun_path[1], name.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  Fd socket = checked_fd(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket");
  return attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0 ? std::move(socket) : Fd{};
}

}  // namespace

Channel::Channel(Files files, End end)
    : memory(map_sealed(files.memory)),
      requests(make_pipe(end == End::client, head().request_writer, head().request_reader,
                         memory.bytes().subspan(kHeadBytes, kRequestRingBytes), std::move(files.request_bell))),
      replies(make_pipe(end == End::worker, head().reply_writer, head().reply_reader,
                        memory.bytes().last(kReplyRingBytes), std::move(files.reply_bell))) {}

Secret make_secret() {
  Secret secret;
  fill_with_random(secret);
  return secret;
}

Fd bind_invited_socket(const Invitation& invitation) {
  Fd socket = attached_socket(invitation, ::bind);
  if (!socket) throw std::system_error(errno, std::generic_category(), "binding a Unix socket");
  return socket;
}

std::optional<Files> receive_files(const Fd& socket, const Invitation& invitation) {
  Secret shown{};
  std::vector<Fd> fds = receive_with_fds(socket.get(), shown).fds;
  if (fds.size() != 3 || !secrets_equal(shown, invitation.clients)) return {};
  return Files{std::move(fds[0]), std::move(fds[1]), std::move(fds[2])};
}

Files share_files(const Invitation& invitation) {
  const Fd socket = attached_socket(invitation, ::connect);
  if (!socket) throw std::runtime_error("shm:// needs both ends on one machine, in one network namespace");
  Fd memory = make_memory_file("dspark-shm", kMemoryBytes);
  auto [request_bell, their_request_bell] = make_socket_pair();
  auto [reply_bell, their_reply_bell] = make_socket_pair();
  if (!send_with_fds(socket.get(), invitation.clients,
                     std::array{memory.get(), their_request_bell.get(), their_reply_bell.get()})) {
    throw std::runtime_error("the client's Unix socket did not take the memory");
  }
  return {std::move(memory), std::move(request_bell), std::move(reply_bell)};
}

}  // namespace dspark::transport::shm
