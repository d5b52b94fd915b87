#include "transport/tcp/tcp_connection.hpp"

#include <stdexcept>

#include "transport/server/framer.hpp"

namespace dspark::transport {
namespace {

constexpr std::string_view kClosedByPeer = "the peer closed it";

class TcpConnection : public Connection {
 public:
  explicit TcpConnection(TcpArrival arrival) : Connection(arrival.scheme, arrival.peer), arrival_(std::move(arrival)) {}

  [[nodiscard]] bool mid_frame() const final { return framer_.holds_bytes() || !framer_.unsent().empty(); }

 protected:
  [[nodiscard]] const Socket& socket() const { return arrival_.socket; }
  Framer& framer() { return framer_; }

  Activity next_request(Incoming& incoming) {
    const Activity activity = framer_.next(incoming);
    return activity == Activity::ended ? end("a frame was too long or had a bad header") : activity;
  }

 private:
  void on_start() final {
    framer_ = Framer(scheme(), arrival_.granted, seat(), arrival_.already_read);
    if (!socket().send_whole(arrival_.welcome)) throw std::runtime_error(std::string(kClosedByPeer));
  }

  TcpArrival arrival_;
  Framer framer_;
};

class SocketConnection final : public TcpConnection {
 public:
  using TcpConnection::TcpConnection;

  Activity poll(Incoming& incoming) override {
    if (!framer().unsent().empty()) return flush();
    if (const Activity held = next_request(incoming); held != Activity::none) return held;
    const auto bytes = socket().receive_some(framer().space());
    if (!bytes) return end(kClosedByPeer);
    if (*bytes == 0) return Activity::none;
    framer().received(*bytes);
    return std::max(Activity::progress, next_request(incoming));
  }

  void send(std::size_t reply_bytes, Duration spent) override {
    framer().frame_reply(reply_bytes, spent);
    flush();
  }

  pollfd prepare_to_sleep() override {
    return {socket().fd(), static_cast<short>(framer().unsent().empty() ? POLLIN : POLLOUT), 0};
  }

 private:
  Activity flush() {
    const auto bytes = socket().send_some(framer().unsent());
    if (!bytes) return end(kClosedByPeer);
    framer().sent(*bytes);
    return *bytes > 0 ? Activity::progress : Activity::none;
  }
};

class UringConnection final : public TcpConnection {
 public:
  UringConnection(TcpArrival arrival, Uring& ring) : TcpConnection(std::move(arrival)), ring_(&ring) {}

  Activity poll(Incoming& incoming) override {
    const Activity sent = collect_send();
    const Activity so_far = std::max(sent, collect_receive());
    if (so_far == Activity::ended || sending_.in_flight || receiving_.in_flight) return so_far;
    if (const Activity held = next_request(incoming); held != Activity::none) return held;
    ring_->queue_receive(receiving_, socket().fd(), framer().space());
    return Activity::progress;
  }

  void send(std::size_t reply_bytes, Duration spent) override {
    framer().frame_reply(reply_bytes, spent);
    ring_->queue_send(sending_, socket().fd(), framer().unsent());
    // The next receive shares the send's system call.
    if (!framer().holds_bytes()) ring_->queue_receive(receiving_, socket().fd(), framer().space());
    ring_->turn();
  }

  pollfd prepare_to_sleep() override { return {ring_->fd(), POLLIN, 0}; }

  bool wind_down() override {
    socket().shut_down();  // Makes both operations complete.
    return !sending_.in_flight && !receiving_.in_flight;
  }

 private:
  Activity collect_send() {
    const auto result = std::exchange(sending_.result, std::nullopt);
    if (!result) return Activity::none;
    if (*result <= 0) return end(kClosedByPeer);
    framer().sent(static_cast<std::size_t>(*result));
    if (!framer().unsent().empty()) ring_->queue_send(sending_, socket().fd(), framer().unsent());
    return Activity::progress;
  }

  Activity collect_receive() {
    // A peer that has only stopped sending still gets its reply first.
    if (!receiving_.result || sending_.in_flight) return Activity::none;
    const int result = *std::exchange(receiving_.result, std::nullopt);
    if (result <= 0) return end(kClosedByPeer);
    framer().received(static_cast<std::size_t>(result));
    return Activity::progress;
  }

  Uring* ring_;
  Uring::Operation sending_;
  Uring::Operation receiving_;
};

}  // namespace

std::unique_ptr<Connection> make_tcp_connection(TcpArrival arrival, Uring* ring) {
  // OpenSSL makes its own socket calls.
  if (ring != nullptr && arrival.socket.tls() == nullptr)
    return std::make_unique<UringConnection>(std::move(arrival), *ring);
  return std::make_unique<SocketConnection>(std::move(arrival));
}

}  // namespace dspark::transport
