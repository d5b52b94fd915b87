#pragma once

#include "base/memory.hpp"
#include "transport/client/link.hpp"
#include "transport/rdma/cm.hpp"
#include "transport/rdma/queue_pair.hpp"
#include "transport/wire/socket.hpp"

namespace dspark::transport {

/// A client's end of o1rdma:// or rdma://. A call is one SEND, which the device gathers from the caller's memory.
class RdmaLink final : public Link {
 public:
  /// What the connection was set up through: a socket for o1rdma://, or a channel and an id for rdma://. Its
  /// descriptor turning readable means the end.
  struct SetupChannel {
    Socket socket;
    std::optional<cm::Channel> channel;
    Owned<rdma_cm_id> id;

    [[nodiscard]] int fd() const { return channel ? channel->fd() : socket.fd(); }
  };

  /// The caller then connects `pair()`.
  RdmaLink(SetupChannel setup, const std::shared_ptr<const Domain>& domain, const LinkShape& shape);

  [[nodiscard]] const SetupChannel& setup() const { return setup_; }
  QueuePair& pair() { return pair_; }
  /// Each call takes one receive, and the first is posted before connecting.
  void post_receive();

  bool begin(const Call& call) override;
  Progress receive_some() override;
  bool wait_to_receive(const Deadline& deadline) override;
  [[nodiscard]] Bytes reply() const override { return inbox_.bytes().subspan(kReplyOffset, reply_bytes_); }
  [[nodiscard]] bool has_hung_up() const override { return is_readable(setup_.fd()); }
  void kill() override { pair_.stop(); }
  [[nodiscard]] Path path() const override;

 private:
  static constexpr std::size_t kReplyOffset = sizeof(ofl::Header);

  [[nodiscard]] bool is_ofl() const { return scheme() == Scheme::o1rdma; }
  std::size_t write_ofl_header(const Call& call);

  SetupChannel setup_;
  std::size_t max_gather_;
  Mapping outbox_;
  Mapping inbox_;
  Owned<ibv_mr> outbox_region_;
  Owned<ibv_mr> inbox_region_;
  QueuePair pair_;
  std::vector<ibv_sge> gather_;
  ofl::Header request_;
  bool receive_posted_ = false;
  std::size_t reply_bytes_ = 0;
};

}  // namespace dspark::transport
