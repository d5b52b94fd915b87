// The client's end.
#include "transport/client/handshake.hpp"
#include "transport/shm/medium.hpp"
#include "transport/shm/setup.hpp"

namespace dspark::transport {
namespace {

constexpr const char* kWorkerClosed = "the worker closed the connection";
constexpr const char* kWorkerBrokeRing = "the worker broke the rules of the shared memory";
constexpr std::size_t kLengthBytes = sizeof(std::uint32_t);

class ShmLink final : public Link {
 public:
  ShmLink(Socket socket, shm::Files files, const shm::Secret& workers, const LinkShape& shape)
      : Link(Scheme::shm, shape.limits),
        socket_(std::move(socket)),
        channel_(std::move(files), socket_.fd(), shm::Channel::End::client),
        outbox_(kLengthBytes + shape.max_prefix_bytes),
        inbox_(kLengthBytes + shape.limits.reply_bytes) {
    channel_.head().workers = workers;
    unsent_.reserve(1 + shape.max_pieces);
  }

  bool begin(const Call& call) override {
    // Copying this much takes less time than waking another thread to do it.
    constexpr std::size_t kSentAtOnceBytes = 128 << 10;
    const std::size_t message_bytes = call.message_bytes();
    store(outbox_, 0, static_cast<std::uint32_t>(message_bytes));
    copy_bytes(call.prefix, MutableBytes(outbox_).subspan(kLengthBytes));
    unsent_.assign(call.pieces.rbegin(), call.pieces.rend());
    unsent_.push_back(Bytes(outbox_).first(kLengthBytes + call.prefix.size()));
    received_bytes_ = 0;
    look_at_socket_at_ = {};
    return message_bytes <= kSentAtOnceBytes && send_some(kLengthBytes + message_bytes) == Progress::done;
  }

  Progress send_some(std::size_t max_bytes) override {
    for (std::size_t sent = 0; !unsent_.empty();) {
      Bytes& part = unsent_.back();
      const auto bytes = channel_.requests.write_some(part.first(std::min(part.size(), max_bytes - sent)));
      if (!bytes) return fail(kWorkerBrokeRing);
      // After a kill the caller may rewrite the pieces, so what was copied meanwhile is never shown.
      if (failed()) return Progress::failed;
      if (*bytes == 0 && !part.empty()) return Progress::pending;
      channel_.requests.publish();
      sent += *bytes;
      part = part.subspan(*bytes);
      if (part.empty()) unsent_.pop_back();
    }
    return Progress::done;
  }

  bool wait_to_send(const Deadline& deadline) override { return sleep_on(channel_.requests, deadline); }

  Progress receive_some() override {
    for (;;) {
      // Read first: what the worker wrote before it left is then seen below.
      const bool had_failed = failed();
      const auto bytes = channel_.replies.read_some(MutableBytes(inbox_).subspan(received_bytes_));
      if (!bytes) return fail(kWorkerBrokeRing);
      if (*bytes == 0) return had_failed ? Progress::failed : note_silence();
      channel_.replies.publish();
      received_bytes_ += *bytes;
      if (received_bytes_ < kLengthBytes) continue;
      const std::size_t frame_bytes = kLengthBytes + load<std::uint32_t>(inbox_);
      if (frame_bytes > inbox_.size() || received_bytes_ > frame_bytes) return fail("the reply is too long");
      if (received_bytes_ == frame_bytes) return Progress::done;
    }
  }

  bool wait_to_receive(const Deadline& deadline) override { return sleep_on(channel_.replies, deadline); }

  [[nodiscard]] Bytes reply() const override { return Bytes(inbox_).first(received_bytes_).subspan(kLengthBytes); }

  [[nodiscard]] bool has_hung_up() const override { return is_readable(socket_.fd()); }

  void kill() override {
    fail(kWorkerClosed);
    for (const Socket* each : {&socket_, &channel_.request_bell, &channel_.reply_bell}) each->shut_down();
  }

 private:
  bool sleep_on(shm::Pipe& pipe, const Deadline& deadline) {
    if (!pipe.prepare_to_sleep()) fail(kWorkerClosed);
    return failed() || pipe.has_news() || deadline.wait_for({pipe.bell(), POLLIN, 0});
  }

  /// Memory does not show that the worker has died. A caller that polls and never sleeps learns it from here.
  Progress note_silence() {
    constexpr Duration kInterval = std::chrono::milliseconds{10};
    const Time now = Clock::now();
    if (now < look_at_socket_at_) return Progress::pending;
    if (std::exchange(look_at_socket_at_, now + kInterval) != Time{} && has_hung_up()) fail(kWorkerClosed);
    return Progress::pending;
  }

  Socket socket_;
  shm::Channel channel_;
  std::vector<std::byte> outbox_;
  /// The last is the next to be sent.
  std::vector<Bytes> unsent_;
  std::vector<std::byte> inbox_;
  std::size_t received_bytes_ = 0;
  /// The clock's epoch until the call's reply has first been looked for.
  Time look_at_socket_at_;
};

class ShmLinkFactory final : public LinkFactory {
 public:
  ShmLinkFactory(Endpoint endpoint, const LinkShape& shape) : endpoint_(std::move(endpoint)), shape_(shape) {}

  std::unique_ptr<Link> dial(Scheme /*scheme*/, const SocketAddress& worker, const Deadline& deadline) override {
    Socket socket = connect_socket(endpoint_, worker, deadline);
    const shm::Invitation invitation{shm::make_secret(), shm::make_secret()};
    const Fd invited = shm::bind_invited_socket(invitation);
    ofl::Handshake hello = ofl::make_hello(ofl::Backend::shm, shape_.service, shape_.limits, {});
    hello.hello.text = {};
    store(std::as_writable_bytes(std::span(hello.hello.text)), 0, invitation);
    const auto workers = load<shm::Secret>(bytes_of(shake_hands(socket, hello, deadline).text));
    // The files were sent before the grant, though a stranger's messages may be ahead of them.
    do {
      if (auto files = shm::receive_files(invited, invitation)) {
        return std::make_unique<ShmLink>(std::move(socket), std::move(*files), workers, shape_);
      }
    } while (is_readable(invited.get()) && Clock::now() < deadline.at);
    throw std::runtime_error("the worker's memory did not arrive; is this process out of descriptors?");
  }

 private:
  Endpoint endpoint_;
  LinkShape shape_;
};

}  // namespace

std::unique_ptr<LinkFactory> make_shm_link_factory(const Endpoint& endpoint, const LinkShape& shape) {
  return std::make_unique<ShmLinkFactory>(endpoint, shape);
}

}  // namespace dspark::transport
