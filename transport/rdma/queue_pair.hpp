#pragma once

#include <optional>

#include "transport/rdma/domain.hpp"
#include "transport/rdma/gid_table.hpp"
#include "transport/wire/ofl.hpp"
#include "transport/wire/priority.hpp"

namespace dspark::transport {

/// A reliable connected queue pair that has at most one receive and one chain of sends outstanding.
class QueuePair {
 public:
  QueuePair(std::shared_ptr<const Domain> domain, std::size_t max_gather);

  /// For o1rdma://. Binds it to a port, and gives what the peer must know.
  ofl::QueuePairAddress bind(const GidChoice& local, unsigned remote_access);
  void connect(const ofl::QueuePairAddress& peer, Priority priority);

  /// For rdma://. The same two steps, along the path that librdmacm has found.
  void bind(rdma_cm_id& id);
  void connect(rdma_cm_id& id, std::uint32_t peer_mtu, Priority priority);
  [[nodiscard]] std::uint32_t number() const { return pair_->qp_num; }
  /// The port's, as an ibv_mtu. Known once it is bound.
  [[nodiscard]] std::uint32_t mtu() const { return address_.mtu; }

  /// The attributes in `mask`, as the device has them. Throws std::system_error.
  [[nodiscard]] ibv_qp_attr query(int mask) const;

  /// `into` may be empty. A failure to post shows as `error`.
  void post_receive(ibv_sge into);
  /// Posts the requests as one chain, inline where they fit. Only the last is signalled.
  void post_sends(std::span<ibv_send_wr> chain);

  /// Reads what has completed; true if anything had.
  bool poll();
  [[nodiscard]] bool sending() const { return sending_; }
  /// The completion of the receive, once the send before it has completed too, so that its buffer is free.
  std::optional<ibv_wc> take_received();
  /// Null while all is well.
  [[nodiscard]] const char* error() const { return error_; }

  /// Makes the next completion turn the descriptor readable. Poll once more before sleeping on it.
  int arm();
  /// After this the device neither reads nor writes memory for it.
  void stop();

  [[nodiscard]] const Domain& domain() const { return *domain_; }

 private:
  enum class Work : std::uint64_t { receive, send };

  void create(std::size_t max_gather);
  [[nodiscard]] ibv_mtu common_mtu(std::uint32_t peer_mtu) const;
  void modify(ibv_qp_attr attributes, int mask, const char* step);

  std::shared_ptr<const Domain> domain_;
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> pair_;
  std::uint32_t max_inline_bytes_ = 0;
  std::uint8_t port_ = 0;
  std::uint8_t gid_index_ = 0;
  ofl::QueuePairAddress address_;
  bool sending_ = false;
  std::optional<ibv_wc> received_;
  const char* error_ = nullptr;
};

inline ibv_send_wr send_request(std::span<ibv_sge> pieces) {
  ibv_send_wr request{};
  request.opcode = IBV_WR_SEND;
  request.sg_list = pieces.data();
  request.num_sge = static_cast<int>(pieces.size());
  return request;
}

}  // namespace dspark::transport
