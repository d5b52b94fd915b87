#include "transport/shm/courier.hpp"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

namespace dspark::transport::shm {
namespace {

/// In messages. Each has three descriptors, which leaves a quarter of the limit for other uses.
std::size_t budget() {
  constexpr rlim_t kMostMessages = 1024;
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return std::min(limit.rlim_cur / 4, kMostMessages);
}

/// The owner of the other end of a TCP connection within this network namespace. See sock_diag(7).
std::optional<uid_t> user_behind(const Socket& tcp_socket) {
  const SocketAddress ours = SocketAddress::local_of(tcp_socket.fd());
  const SocketAddress theirs = SocketAddress::peer_of(tcp_socket.fd());
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question{{sizeof question, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST},
             {.sdiag_family = static_cast<std::uint8_t>(ours.family()),
              .sdiag_protocol = IPPROTO_TCP,
              .id = {.idiag_sport = htons(theirs.port()),
                     .idiag_dport = htons(ours.port()),
                     .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  const std::size_t ip_bytes = ours.family() == AF_INET ? sizeof(in_addr) : sizeof(in6_addr);
  copy_bytes(bytes_of(theirs.ip()).last(ip_bytes), std::as_writable_bytes(std::span(question.body.id.idiag_src)));
  copy_bytes(bytes_of(ours.ip()).last(ip_bytes), std::as_writable_bytes(std::span(question.body.id.idiag_dst)));

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer{};
  const Fd kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG));
  ::send(kernel.get(), &question, sizeof question, 0);
  ::recv(kernel.get(), &answer, sizeof answer, 0);
  // A socket that its owner has closed is reported as root's.
  if (answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY || answer.body.idiag_state != TCP_ESTABLISHED) return {};
  return answer.body.idiag_uid;
}

}  // namespace

Files Courier::share_files(const Socket& tcp_socket, const Invitation& invitation) {
  forget_delivered();
  const std::optional<uid_t> user = user_behind(tcp_socket);
  const auto own = static_cast<std::size_t>(std::ranges::count(unread_, user, &Unread::user));
  if (unread_.size() + own >= budget()) {
    throw std::runtime_error("too much shared memory waits for this user's processes, which do not take it; end them");
  }
  Fd socket = connect_to_invited_socket(invitation);
  Files ours = send_files(socket, invitation);
  unread_.push_back({user, std::move(socket)});
  return ours;
}

void Courier::forget_delivered() {
  std::erase_if(unread_, [](const Unread& each) {
    int queued_bytes = 0;
    ::ioctl(each.socket.get(), SIOCOUTQ, &queued_bytes);
    return queued_bytes == 0;
  });
}

}  // namespace dspark::transport::shm
