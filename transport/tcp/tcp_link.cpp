#include "transport/tcp/tcp_link.hpp"

#include <sys/uio.h>

#include "transport/client/handshake.hpp"

namespace dspark::transport {
namespace {

constexpr const char* kClosed = "the worker closed the connection";

class TcpLink final : public Link {
 public:
  TcpLink(Scheme scheme, Socket socket, const LinkShape& shape)
      : Link(scheme, shape.limits),
        socket_(std::move(socket)),
        header_bytes_(is_ofl() ? sizeof(ofl::Header) : sizeof(std::uint32_t)),
        outbox_(header_bytes_ + shape.max_prefix_bytes),
        inbox_(header_bytes_ + shape.limits.reply_bytes) {
    parts_.reserve(1 + shape.max_pieces);
  }

  bool begin(const Call& call) override {
    request_ = {.op = call.op,
                .request_id = request_.request_id + 1,
                .generation = call.seq,
                .payload_bytes = static_cast<std::uint32_t>(call.message_bytes()),
                .reply_capacity = limits().reply_bytes};
    is_ofl() ? store(outbox_, 0, request_) : store(outbox_, 0, request_.payload_bytes);
    copy_bytes(call.prefix, MutableBytes(outbox_).subspan(header_bytes_));
    parts_.assign(1, {outbox_.data(), header_bytes_ + call.prefix.size()});
    for (const Bytes piece : call.pieces) parts_.push_back({const_cast<std::byte*>(piece.data()), piece.size()});
    next_part_ = 0;
    received_bytes_ = 0;
    sending_.store(true, std::memory_order_relaxed);
    return false;
  }

  [[nodiscard]] Path path() const override { return {socket_.mtu_bytes()}; }

  Progress send_some(std::size_t max_bytes) override {
    const auto sent = socket_.tls() != nullptr ? encrypt_parts(max_bytes) : send_parts(max_bytes);
    if (!sent) return fail(kClosed);
    for (std::size_t left = *sent; next_part_ < parts_.size(); ++next_part_) {
      iovec& part = parts_[next_part_];
      if (left < part.iov_len) {
        part = {static_cast<std::byte*>(part.iov_base) + left, part.iov_len - left};
        return Progress::pending;
      }
      left -= part.iov_len;
    }
    sending_.store(false, std::memory_order_release);
    return Progress::done;
  }

  bool wait_to_send(const Deadline& deadline) override { return deadline.wait_for({socket_.fd(), POLLOUT, 0}); }

  Progress receive_some() override {
    // Another thread may be sending, and TLS allows only one at a time. No reply can come before it is done.
    if (socket_.tls() != nullptr && sending_.load(std::memory_order_acquire)) {
      return failed() ? Progress::failed : Progress::pending;
    }
    const auto bytes = socket_.receive_some(MutableBytes(inbox_).subspan(received_bytes_));
    if (!bytes) return fail(kClosed);
    received_bytes_ += *bytes;
    if (received_bytes_ < header_bytes_) return Progress::pending;
    if (is_ofl() && !ofl::answers(load<ofl::Header>(inbox_), request_))
      return fail("the ofl response does not fit the request");
    const std::size_t frame_bytes =
        header_bytes_ + load<std::uint32_t>(inbox_, is_ofl() ? offsetof(ofl::Header, payload_bytes) : 0);
    if (frame_bytes > inbox_.size() || received_bytes_ > frame_bytes) return fail("the reply is too long");
    return received_bytes_ == frame_bytes ? Progress::done : Progress::pending;
  }

  bool wait_to_receive(const Deadline& deadline) override { return deadline.wait_for({socket_.fd(), POLLIN, 0}); }

  [[nodiscard]] Bytes reply() const override { return Bytes(inbox_).first(received_bytes_).subspan(header_bytes_); }

  [[nodiscard]] bool has_hung_up() const override { return is_readable(socket_.fd()); }

  void kill() override {
    // Closing then resets the connection, and drops what the kernel has not sent.
    const linger at_once{1, 0};
    ::setsockopt(socket_.fd(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    socket_.shut_down();
  }

 private:
  [[nodiscard]] bool is_ofl() const { return scheme() == Scheme::o1tcp; }

  std::optional<std::size_t> encrypt_parts(std::size_t max_bytes) {
    // A record that was begun must be offered again whole, so no part is cut shorter than one.
    constexpr std::size_t kRecordBytes = 16 << 10;
    std::size_t total = 0;
    for (std::size_t index = next_part_; index < parts_.size() && total < max_bytes; ++index) {
      const Bytes part(static_cast<const std::byte*>(parts_[index].iov_base), parts_[index].iov_len);
      const auto sent = socket_.send_some(part.first(std::min(part.size(), std::max(max_bytes - total, kRecordBytes))));
      if (!sent) return {};
      total += *sent;
      if (*sent < part.size()) break;
    }
    return total;
  }

  std::optional<std::size_t> send_parts(std::size_t max_bytes) {
    std::size_t last = next_part_;
    for (; last + 1 < parts_.size() && parts_[last].iov_len < max_bytes; ++last) max_bytes -= parts_[last].iov_len;
    const std::size_t whole_bytes = std::exchange(parts_[last].iov_len, std::min(parts_[last].iov_len, max_bytes));
    msghdr message{};
    message.msg_iov = &parts_[next_part_];
    message.msg_iovlen = last + 1 - next_part_;
    const auto sent = bytes_moved(::sendmsg(socket_.fd(), &message, MSG_DONTWAIT | MSG_NOSIGNAL));
    parts_[last].iov_len = whole_bytes;
    return sent;
  }

  Socket socket_;
  std::size_t header_bytes_;
  ofl::Header request_;
  std::vector<std::byte> outbox_;
  std::vector<iovec> parts_;
  std::size_t next_part_ = 0;
  std::atomic<bool> sending_{false};
  std::vector<std::byte> inbox_;
  std::size_t received_bytes_ = 0;
};

class TcpLinkFactory final : public LinkFactory {
 public:
  TcpLinkFactory(Endpoint endpoint, const LinkShape& shape) : endpoint_(std::move(endpoint)), shape_(shape) {}

  std::unique_ptr<Link> dial(Scheme scheme, const SocketAddress& worker, const Deadline& deadline) override {
    Socket socket = connect_socket(endpoint_, worker, deadline);
    if (scheme == Scheme::o1tcp) {
      shake_hands(socket, ofl::make_hello(ofl::Backend::tcp, shape_.service, shape_.limits, {}), deadline);
    }
    return std::make_unique<TcpLink>(scheme, std::move(socket), shape_);
  }

 private:
  Endpoint endpoint_;
  LinkShape shape_;
};

}  // namespace

std::unique_ptr<LinkFactory> make_tcp_link_factory(const Endpoint& endpoint, const LinkShape& shape) {
  return std::make_unique<TcpLinkFactory>(endpoint, shape);
}

}  // namespace dspark::transport
