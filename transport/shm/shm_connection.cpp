// The worker's end. It copies each request from the shared ring into its seat, and only that copy is ever parsed.
#include "transport/server/framer.hpp"
#include "transport/shm/courier.hpp"
#include "transport/shm/medium.hpp"

namespace dspark::transport {
namespace {

constexpr std::string_view kBrokenRing = "the peer broke the rules of the shared memory";

class ShmConnection final : public Connection {
 public:
  ShmConnection(const GreetedPeer& peer, const ofl::Hello& asked, shm::Courier& courier)
      : Connection(Scheme::shm, peer.address),
        asked_(asked),
        channel_(courier.share_files(*peer.socket, load<shm::Invitation>(bytes_of(asked.text))), peer.socket->fd(),
                 shm::Channel::End::worker),
        socket_(std::move(*peer.socket)) {}
  ~ShmConnection() override { channel_.free_pages(/*keep_replies=*/is_proven_); }

  [[nodiscard]] pollfd hangup_event() const override { return {socket_.fd(), POLLRDHUP, 0}; }
  [[nodiscard]] bool mid_frame() const override { return framer_.holds_bytes() || !framer_.unsent().empty(); }

  Activity poll(Incoming& incoming) override {
    if (!framer_.unsent().empty()) return flush();
    // As much as the ring holds, and then the other connections get their turn.
    constexpr int kMaxChunks = 32;
    for (int chunk = 0; chunk < kMaxChunks; ++chunk) {
      if (const Activity held = next_request(incoming); held != Activity::none) return held;
      const auto bytes = channel_.requests.read_some(framer_.space());
      if (!bytes) return end(kBrokenRing);
      if (*bytes == 0) return chunk > 0 ? Activity::progress : Activity::none;
      channel_.requests.publish();
      framer_.received(*bytes);
    }
    return Activity::progress;
  }

  void send(std::size_t reply_bytes, Duration spent) override {
    framer_.frame_reply(reply_bytes, spent);
    flush();
  }

  pollfd prepare_to_sleep() override {
    shm::Pipe& awaited = framer_.unsent().empty() ? channel_.requests : channel_.replies;
    if (!awaited.prepare_to_sleep()) hang_up();
    return {awaited.bell(), POLLIN, 0};
  }

 private:
  void on_start() override {
    framer_ = Framer(scheme(), asked_.limits, seat(), {});
    ofl::Handshake grant = ofl::make_grant(asked_);
    copy_bytes(secret_, std::as_writable_bytes(std::span(grant.hello.text)));
    if (!socket_.send_whole(bytes_of(grant))) throw std::runtime_error("the peer closed it");
  }

  Activity next_request(Incoming& incoming) {
    const Activity activity = framer_.next(incoming);
    if (activity == Activity::ended) return end("a frame was too long");
    if (activity != Activity::request || is_proven_) return activity;
    is_proven_ = secrets_equal(channel_.head().workers, secret_);
    return is_proven_ ? activity : end("the memory has reached another process than the one that asked for it");
  }

  Activity flush() {
    Activity activity = Activity::none;
    while (!framer_.unsent().empty()) {
      const auto bytes = channel_.replies.write_some(framer_.unsent());
      if (!bytes) return end(kBrokenRing);
      if (*bytes == 0) break;
      channel_.replies.publish();
      framer_.sent(*bytes);
      activity = Activity::progress;
    }
    return activity;
  }

  ofl::Hello asked_;
  shm::Channel channel_;
  /// Taken last, so that a peer which is refused can still be told why.
  Socket socket_;
  shm::Secret secret_ = shm::make_secret();
  bool is_proven_ = false;
  Framer framer_;
};

class ShmAcceptor final : public Acceptor {
 public:
  void open(MessageLimits /*limits*/, const std::vector<MutableBytes>& /*buffers*/) override {}
  Offer offer(const SocketAddress& /*address*/) override { return {{Scheme::shm}}; }

  std::unique_ptr<Connection> accept(const GreetedPeer& peer) override {
    if (!peer.hello || peer.hello->backend != ofl::Backend::shm) return nullptr;
    return std::make_unique<ShmConnection>(peer, *peer.hello, courier_);
  }

  std::vector<std::unique_ptr<Connection>> handle_events() override {
    courier_.forget_delivered();
    return {};
  }

 private:
  shm::Courier courier_;
};

}  // namespace

std::unique_ptr<Acceptor> make_shm_acceptor(const NetworkOptions& /*options*/) {
  return std::make_unique<ShmAcceptor>();
}

}  // namespace dspark::transport
