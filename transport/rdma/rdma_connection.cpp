#include "transport/rdma/rdma_connection.hpp"

#include "transport/rdma/queue_pair.hpp"

namespace dspark::transport {
namespace {

class RdmaConnection : public Connection {
 public:
  Activity poll(Incoming& incoming) final {
    const bool moved = pair_.poll();
    if (pair_.error() != nullptr) return end(pair_.error());
    const auto received = pair_.take_received();
    if (!received) return moved ? Activity::progress : Activity::none;
    const bool valid = received->opcode == IBV_WC_RECV && parse(inbox().first(received->byte_len), incoming);
    return valid ? Activity::request : end("a request broke the framing rules");
  }

  [[nodiscard]] bool mid_frame() const final { return pair_.sending(); }
  pollfd prepare_to_sleep() final { return {pair_.arm(), POLLIN, 0}; }

 protected:
  RdmaConnection(Scheme scheme, const std::string& peer, std::shared_ptr<const Domain> domain)
      : Connection(scheme, peer), pair_(std::move(domain), 1) {}

  QueuePair& pair() { return pair_; }
  /// Done before each reply, so that the next request never finds the receiver not ready.
  void post_receive() { pair_.post_receive(pair_.domain().piece(inbox())); }
  [[nodiscard]] ibv_sge reply_piece(std::size_t offset, std::size_t bytes) const {
    return pair_.domain().piece(seat().reply.subspan(offset, bytes));
  }

 private:
  [[nodiscard]] virtual MutableBytes inbox() const = 0;
  virtual bool parse(Bytes received, Incoming& incoming) = 0;

  QueuePair pair_;
};

class OflConnection final : public RdmaConnection {
 public:
  OflConnection(Socket& socket, const std::string& peer, const ofl::Hello& hello, std::shared_ptr<const Domain> domain,
                const GidChoice& local, Priority priority)
      : RdmaConnection(Scheme::o1rdma, peer, std::move(domain)), grant_(ofl::make_grant(hello, pair().bind(local, 0))) {
    pair().connect(hello.queue_pair, priority);
    socket_ = std::move(socket);
  }

  [[nodiscard]] pollfd hangup_event() const override { return {socket_.fd(), POLLIN, 0}; }

  void send(std::size_t reply_bytes, Duration spent) override {
    const ofl::Header response = ofl::make_response(request_.header, grant_.hello.limits, reply_bytes, spent);
    store(seat().reply, 0, response);
    std::size_t count = 0;
    for (std::size_t written = 0, range = 0; written < response.payload_bytes; ++range) {
      const ofl::ReplyRange& into = request_.ranges[range];
      const std::size_t bytes = std::min<std::size_t>(into.bytes, response.payload_bytes - written);
      if (bytes > 0) set_write(count++, reply_piece(Seat::kMessageOffset + written, bytes), into.address, into.rkey);
      written += bytes;
    }
    set_write(count, reply_piece(0, sizeof response), request_.header.response_address, request_.header.response_rkey);
    writes_[count].opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    writes_[count].imm_data = htobe32(static_cast<std::uint32_t>(response.request_id));
    post_receive();
    pair().post_sends(std::span(writes_).first(count + 1));
  }

 private:
  void on_start() override {
    post_receive();
    if (!socket_.send_whole(bytes_of(grant_))) throw std::runtime_error("the peer closed the connection");
  }

  /// Placed for the usual single reply range.
  [[nodiscard]] MutableBytes inbox() const override {
    return seat().request.subspan(
        Seat::kMessageOffset - sizeof(ofl::Header) - sizeof(ofl::ReplyRange),
        sizeof(ofl::Header) + ofl::kMaxRanges * sizeof(ofl::ReplyRange) + grant_.hello.limits.request_bytes);
  }

  bool parse(Bytes received, Incoming& incoming) override {
    if (!ofl::parse_rdma_request(received, grant_.hello.limits, request_)) return false;
    incoming = {request_.payload, request_.header.op == ofl::kEchoOp};
    return true;
  }

  void set_write(std::size_t index, const ibv_sge& piece, std::uint64_t address, std::uint32_t rkey) {
    pieces_[index] = piece;
    ibv_send_wr& write = writes_[index] = send_request({&pieces_[index], 1});
    write.opcode = IBV_WR_RDMA_WRITE;
    write.wr.rdma = {address, rkey};
  }

  ofl::Handshake grant_;
  Socket socket_;
  ofl::RdmaRequest request_;
  std::array<ibv_sge, ofl::kMaxRanges + 1> pieces_{};
  std::array<ibv_send_wr, ofl::kMaxRanges + 1> writes_{};
};

class CmConnection final : public RdmaConnection {
 public:
  CmConnection(Owned<rdma_cm_id>& request, const std::string& peer, const cm::ConnectData& asked, const Proof& proof,
               std::shared_ptr<const Domain> domain, Priority priority)
      : RdmaConnection(Scheme::rdma, peer, std::move(domain)), granted_(asked.limits), proof_(proof) {
    pair().connect(*request, asked.mtu, priority);
    id_ = std::move(request);
    id_->context = static_cast<Connection*>(this);
  }

  void send(std::size_t reply_bytes, Duration /*spent*/) override {
    if (reply_bytes > granted_.reply_bytes) {
      end("a reply exceeded the limit that the peer asked for");
      return;
    }
    ibv_sge piece = reply_piece(Seat::kMessageOffset, reply_bytes);
    ibv_send_wr request = send_request({&piece, 1});
    post_receive();
    pair().post_sends({&request, 1});
  }

  /// The peer's card acknowledges an empty WRITE by itself, and checks no key for it. Without an answer it fails.
  void probe_peer() override {
    ibv_send_wr write = send_request({});
    write.opcode = IBV_WR_RDMA_WRITE;
    pair().post_sends({&write, 1});
  }

 private:
  void on_start() override {
    post_receive();
    const cm::Greeting data{{.limits = granted_, .mtu = pair().mtu()}, proof_};
    rdma_conn_param parameters = cm::connection_parameters(data, pair().number());
    check(rdma_core().rdma_accept(id_.get(), &parameters), "rdma_accept");
  }

  [[nodiscard]] MutableBytes inbox() const override {
    return seat().request.subspan(Seat::kMessageOffset, granted_.request_bytes);
  }

  bool parse(Bytes received, Incoming& incoming) override {
    incoming = {received};
    return true;
  }

  MessageLimits granted_;
  Proof proof_;
  Owned<rdma_cm_id> id_;
};

}  // namespace

std::unique_ptr<Connection> make_ofl_rdma_connection(Socket& socket, const std::string& peer, const ofl::Hello& hello,
                                                     std::shared_ptr<const Domain> domain, const GidChoice& local,
                                                     Priority priority) {
  return std::make_unique<OflConnection>(socket, peer, hello, std::move(domain), local, priority);
}

std::unique_ptr<Connection> make_cm_connection(Owned<rdma_cm_id>& request, const std::string& peer,
                                               const cm::ConnectData& asked, const Proof& proof,
                                               std::shared_ptr<const Domain> domain, Priority priority) {
  return std::make_unique<CmConnection>(request, peer, asked, proof, std::move(domain), priority);
}

}  // namespace dspark::transport
