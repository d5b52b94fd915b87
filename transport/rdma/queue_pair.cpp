#include "transport/rdma/queue_pair.hpp"

#include <random>

#include "base/fd.hpp"

namespace dspark::transport {
namespace {

/// The longest chain is a WRITE for each reply range and one for the header.
constexpr std::uint32_t kSendDepth = ofl::kMaxRanges + 1;
constexpr std::uint32_t kReceiveDepth = 1;
/// In the error state every request completes, signalled or not.
constexpr int kCompletionDepth = 32;
static_assert(kCompletionDepth >= kSendDepth + kReceiveDepth);

// What ofl prescribes: a lost packet is sent again after 67 ms, and one that found no receive after 0.64 ms.
constexpr std::uint8_t kHopLimit = 64, kAckTimeout = 14, kRetries = 7, kRnrRetries = 7, kRnrTimer = 12;
constexpr std::uint32_t kPsnMask = 0xFFFFFF;

struct Transition {
  ibv_qp_attr attributes{};
  int mask = 0;
};

/// What librdmacm would do to a queue pair of its own.
Transition transition_to(ibv_qp_state state, rdma_cm_id& id) {
  Transition transition{.attributes = {.qp_state = state}};
  check(rdma_core().rdma_init_qp_attr(&id, &transition.attributes, &transition.mask), "rdma_init_qp_attr");
  return transition;
}

}  // namespace

QueuePair::QueuePair(std::shared_ptr<const Domain> domain, std::size_t max_gather)
    : domain_(std::move(domain)),
      channel_(own(rdma_core().ibv_create_comp_channel(domain_->device()), "ibv_create_comp_channel")),
      completions_(own(rdma_core().ibv_create_cq(domain_->device(), kCompletionDepth, nullptr, channel_.get(), 0),
                       "ibv_create_cq")) {
  set_nonblocking(channel_->fd);
  create(max_gather);
}

void QueuePair::create(std::size_t max_gather) {
  // Devices do not say how much they can inline; they refuse, or say what they have granted.
  for (const std::uint32_t inline_bytes : {512U, 256U, 64U, 0U}) {
    ibv_qp_init_attr attributes{};
    attributes.send_cq = attributes.recv_cq = completions_.get();
    attributes.qp_type = IBV_QPT_RC;
    attributes.cap = {kSendDepth, kReceiveDepth, static_cast<std::uint32_t>(max_gather), 1, inline_bytes};
    pair_.reset(rdma_core().ibv_create_qp(domain_->get(), &attributes));
    max_inline_bytes_ = attributes.cap.max_inline_data;
    if (pair_) return;
  }
  check(-1, "ibv_create_qp");
}

void QueuePair::modify(ibv_qp_attr attributes, int mask, const char* step) {
  check(rdma_core().ibv_modify_qp(pair_.get(), &attributes, mask), step);
}

ibv_mtu QueuePair::common_mtu(std::uint32_t peer_mtu) const {
  if (peer_mtu < IBV_MTU_256 || peer_mtu > IBV_MTU_4096) throw std::runtime_error("the peer's MTU is not an ibv_mtu");
  return static_cast<ibv_mtu>(std::min(peer_mtu, mtu()));
}

ofl::QueuePairAddress QueuePair::bind(const GidChoice& local, unsigned remote_access) {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.port_num = local.port.number;
  attributes.qp_access_flags = remote_access;
  modify(attributes, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
         "binding the queue pair to its port");
  if (local.entry.index > UINT8_MAX)
    throw std::runtime_error("verbs cannot use a GID index above 255; remove some addresses from the interface");
  port_ = local.port.number;
  gid_index_ = static_cast<std::uint8_t>(local.entry.index);
  address_ = {pair_->qp_num, std::random_device{}() & kPsnMask, local.entry.gid,
              static_cast<std::uint32_t>(std::countr_zero(local.port.mtu_bytes / 128))};
  return address_;
}

void QueuePair::connect(const ofl::QueuePairAddress& peer, Priority priority) {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_RTR;
  attributes.path_mtu = common_mtu(peer.mtu);
  attributes.dest_qp_num = peer.number;
  attributes.rq_psn = peer.first_psn & kPsnMask;
  attributes.max_dest_rd_atomic = 1;
  attributes.min_rnr_timer = kRnrTimer;
  attributes.ah_attr.is_global = 1;
  attributes.ah_attr.port_num = port_;
  attributes.ah_attr.grh = {std::bit_cast<ibv_gid>(peer.gid), 0, gid_index_, kHopLimit, priority.traffic_class};
  attributes.ah_attr.sl = priority.service_level;
  modify(attributes,
         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         "finding a path to the peer's GID");

  attributes.qp_state = IBV_QPS_RTS;
  attributes.timeout = kAckTimeout;
  attributes.retry_cnt = kRetries;
  attributes.rnr_retry = kRnrRetries;
  attributes.sq_psn = address_.first_psn;
  attributes.max_rd_atomic = 1;
  modify(attributes,
         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
         "making the queue pair ready to send");
}

void QueuePair::bind(rdma_cm_id& id) {
  const Transition init = transition_to(IBV_QPS_INIT, id);
  modify(init.attributes, init.mask, "binding the queue pair to its port");
  address_.mtu = active_mtu(id.verbs, id.port_num);
}

void QueuePair::connect(rdma_cm_id& id, std::uint32_t peer_mtu, Priority priority) {
  bind(id);  // Again, since only now is the path's partition known.
  Transition receive = transition_to(IBV_QPS_RTR, id);
  receive.attributes.path_mtu = std::min(receive.attributes.path_mtu, common_mtu(peer_mtu));
  receive.attributes.min_rnr_timer = kRnrTimer;  // In place of 655 ms.
  if (priority.traffic_class != 0) receive.attributes.ah_attr.grh.traffic_class = priority.traffic_class;
  if (priority.service_level != 0) receive.attributes.ah_attr.sl = priority.service_level;
  modify(receive.attributes, receive.mask, "finding a path to the peer");

  Transition send = transition_to(IBV_QPS_RTS, id);
  send.attributes.timeout = kAckTimeout;  // In place of a second or two.
  modify(send.attributes, send.mask, "making the queue pair ready to send");
}

ibv_qp_attr QueuePair::query(int mask) const {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr at_creation{};
  check(rdma_core().ibv_query_qp(pair_.get(), &attributes, mask, &at_creation), "ibv_query_qp");
  return attributes;
}

void QueuePair::post_receive(ibv_sge into) {
  // To some devices a piece of length 0 means 2 GiB.
  ibv_recv_wr request{static_cast<std::uint64_t>(Work::receive), nullptr, &into, into.length > 0 ? 1 : 0};
  ibv_recv_wr* refused = nullptr;
  if (ibv_post_recv(pair_.get(), &request, &refused) != 0) error_ = "the device refused a receive";
}

void QueuePair::post_sends(std::span<ibv_send_wr> chain) {
  for (ibv_send_wr& request : chain) {
    std::size_t bytes = 0;
    for (int i = 0; i < request.num_sge; ++i) bytes += request.sg_list[i].length;
    const bool last = &request == &chain.back();
    request.wr_id = static_cast<std::uint64_t>(Work::send);
    request.next = last ? nullptr : &request + 1;
    request.send_flags =
        (bytes <= max_inline_bytes_ ? unsigned{IBV_SEND_INLINE} : 0) | (last ? unsigned{IBV_SEND_SIGNALED} : 0);
  }
  sending_ = true;
  ibv_send_wr* refused = nullptr;
  if (ibv_post_send(pair_.get(), chain.data(), &refused) != 0) error_ = "the device refused a send";
}

bool QueuePair::poll() {
  std::array<ibv_wc, 2> done;  // NOLINT(cppcoreguidelines-pro-type-member-init): filled as far as it is read
  const int count = ibv_poll_cq(completions_.get(), done.size(), done.data());
  if (count < 0) error_ = "the completion queue failed";
  if (domain_->is_removed()) error_ = "the device is gone";
  for (const ibv_wc& each : std::span(done).first(static_cast<std::size_t>(std::max(count, 0)))) {
    if (each.status != IBV_WC_SUCCESS) {
      if (error_ == nullptr) error_ = rdma_core().ibv_wc_status_str(each.status);
    } else if (Work{each.wr_id} == Work::send) {
      sending_ = false;
    } else {
      received_ = each;
    }
  }
  return count != 0;
}

std::optional<ibv_wc> QueuePair::take_received() {
  return sending_ ? std::nullopt : std::exchange(received_, std::nullopt);
}

int QueuePair::arm() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (rdma_core().ibv_get_cq_event(channel_.get(), &queue, &context) == 0) rdma_core().ibv_ack_cq_events(queue, 1);
  // A removed device leaves the channel readable for ever.
  if (errno != EAGAIN || ibv_req_notify_cq(completions_.get(), 0) != 0) error_ = "the device is gone";
  return channel_->fd;
}

void QueuePair::stop() {
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_ERR;
  rdma_core().ibv_modify_qp(pair_.get(), &attributes, IBV_QP_STATE);
}

}  // namespace dspark::transport
