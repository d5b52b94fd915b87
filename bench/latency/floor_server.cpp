// floor_server spin|block
// The least that a worker could do over tcp://: read a frame, and write as many bytes as the worker would. It has the
// worker's socket options, serves one connection at a time, and prints its port as the worker does.
#include <fmt/format.h>

#include <iostream>

#include "base/memory.hpp"
#include "protocol/step_reply.hpp"
#include "transport/server/connection.hpp"
#include "transport/wire/socket.hpp"

namespace dspark {
namespace {

constexpr std::size_t kLengthBytes = sizeof(std::uint32_t);

bool read_frame(int fd, MutableBytes inbox, int flags) {
  for (std::size_t held = 0; held < kLengthBytes || held < kLengthBytes + load<std::uint32_t>(inbox);) {
    const ssize_t bytes = ::recv(fd, &inbox[held], inbox.size() - held, flags);
    if (bytes == 0 || (bytes < 0 && errno != EAGAIN)) return false;
    held += static_cast<std::size_t>(std::max<ssize_t>(bytes, 0));
  }
  return true;
}

std::uint32_t reply_bytes_for(Bytes message, std::uint32_t num_spec) {
  if (load<protocol::Header>(message).op != protocol::Op::step) return sizeof(protocol::Header);
  const std::size_t entries = load<protocol::StepHead>(message, sizeof(protocol::Header)).entry_count;
  return static_cast<std::uint32_t>(sizeof(protocol::Header) + protocol::step_reply_bytes(entries, num_spec, 0));
}

[[noreturn]] void serve(int receive_flags) {
  const Geometry geometry;
  const Mapping memory = Mapping::anonymous(protocol::request_limit_bytes(geometry));
  const MutableBytes inbox = memory.bytes().subspan(transport::Seat::kMessageOffset - kLengthBytes);
  std::vector<std::byte> outbox(protocol::reply_limit_bytes(geometry));
  const auto listener = transport::listen_on(transport::HostPort::parse("127.0.0.1:0").resolve().front()).value();
  std::cout << fmt::format(R"({{"port": {}}})", transport::SocketAddress::local_of(listener.fd()).port()) << std::endl;
  for (;;) {
    pollfd waiting{listener.fd(), POLLIN, 0};
    poll_until({&waiting, 1}, kNever);
    const Fd peer(::accept4(listener.fd(), nullptr, nullptr, SOCK_CLOEXEC));
    while (read_frame(peer.get(), inbox, receive_flags)) {
      const std::uint32_t bytes = reply_bytes_for(inbox.subspan(kLengthBytes), geometry.num_spec);
      store(outbox, 0, bytes);
      ::send(peer.get(), outbox.data(), kLengthBytes + bytes, MSG_NOSIGNAL);
    }
  }
}

}  // namespace
}  // namespace dspark

int main(int argc, char** argv) try {
  const std::string_view waiting = argc == 2 ? argv[1] : "";
  if (waiting != "spin" && waiting != "block") throw std::invalid_argument("usage: floor_server spin|block");
  dspark::serve(waiting == "spin" ? MSG_DONTWAIT : 0);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
