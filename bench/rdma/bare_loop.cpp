#include "bare_loop.hpp"

#include <bit>

#include "transport/rdma/queue_pair.hpp"

namespace dspark::bench {
namespace {

using transport::check;
using transport::own;

constexpr std::uint32_t kDepth = 64;
/// Enough for the reply to four requests, and within what cards offer.
constexpr std::uint32_t kInlineBytes = 256;
constexpr unsigned kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

unsigned inline_flag(const ibv_sge& piece) { return piece.length <= kInlineBytes ? unsigned{IBV_SEND_INLINE} : 0; }

void post(ibv_qp& pair, ibv_send_wr& first) {
  ibv_send_wr* refused = nullptr;
  check(ibv_post_send(&pair, &first, &refused), "ibv_post_send");
}

}  // namespace

BareLoop::End::End(const transport::Domain& domain, std::size_t buffer_bytes)
    : buffer(Mapping::anonymous(buffer_bytes)),
      region(domain.register_memory(buffer.bytes(), kAccess)),
      completions(own(ibv_create_cq(domain.device(), 2 * kDepth, nullptr, nullptr, 0), "ibv_create_cq")) {
  ibv_qp_init_attr shape{.send_cq = completions.get(),
                         .recv_cq = completions.get(),
                         .cap = {kDepth, 1, 1, 1, kInlineBytes},
                         .qp_type = IBV_QPT_RC};
  pair = own(ibv_create_qp(domain.get(), &shape), "ibv_create_qp");
}

void BareLoop::End::connect(const transport::GidChoice& local, const End& peer) {
  ibv_qp_attr settings{.path_mtu = transport::active_mtu(pair->context, local.port.number),
                       .dest_qp_num = peer.pair->qp_num,
                       .qp_access_flags = kAccess,
                       .ah_attr = {.grh = {.dgid = std::bit_cast<ibv_gid>(local.entry.gid),
                                           .sgid_index = static_cast<std::uint8_t>(local.entry.index),
                                           .hop_limit = 64},
                                   .is_global = 1,
                                   .port_num = local.port.number},
                       .min_rnr_timer = 12,
                       .port_num = local.port.number,
                       .timeout = 14,
                       .retry_cnt = 7,
                       .rnr_retry = 7};
  const auto move_to = [&](ibv_qp_state state, int mask) {
    settings.qp_state = state;
    check(ibv_modify_qp(pair.get(), &settings, IBV_QP_STATE | mask), "ibv_modify_qp");
  };
  move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  post_receive();
  move_to(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                           IBV_QP_MIN_RNR_TIMER);
  move_to(IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

void BareLoop::End::post_receive() {
  ibv_sge into = transport::piece_of(*region, buffer.bytes());
  ibv_recv_wr request{.sg_list = &into, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  check(ibv_post_recv(pair.get(), &request, &refused), "ibv_post_recv");
}

bool BareLoop::End::poll() {
  ibv_wc done;
  if (ibv_poll_cq(completions.get(), 1, &done) == 0) return false;
  if (done.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(done.status));
  return (done.opcode & IBV_WC_RECV) != 0;
}

BareLoop::BareLoop(const transport::GidChoice& local, std::size_t max_request_bytes)
    : domain_(transport::Domains({}).named(local.port.device)),
      server_(*domain_, max_request_bytes),
      client_(*domain_, max_request_bytes) {
  server_.connect(local, client_);
  client_.connect(local, server_);
}

void BareLoop::serve(const std::stop_token& stop, Style style, std::size_t reply_bytes) {
  ibv_sge reply = transport::piece_of(*server_.region, server_.buffer.bytes().first(reply_bytes));
  ibv_sge header = transport::piece_of(*server_.region, server_.buffer.bytes().first(sizeof(transport::ofl::Header)));
  std::array requests = {transport::send_request({&reply, 1}), transport::send_request({&header, 1})};
  if (style.writes) {
    requests[0].opcode = IBV_WR_RDMA_WRITE;
    requests[1].opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    requests[0].wr.rdma =
        requests[1].wr.rdma = {reinterpret_cast<std::uintptr_t>(client_.region->addr), client_.region->rkey};
    if (style.chained) requests[0].next = &requests[1];
  }
  unsigned posted = 0;
  while (!stop.stop_requested()) {
    if (!server_.poll()) continue;
    server_.post_receive();
    for (ibv_send_wr& request : std::span(requests).first(style.writes ? 2 : 1)) {
      request.send_flags = (style.inlined ? inline_flag(*request.sg_list) : 0) |
                           (posted++ % style.signal_every == style.signal_every - 1 ? unsigned{IBV_SEND_SIGNALED} : 0);
    }
    post(*server_.pair, requests[0]);
    if (!style.chained) post(*server_.pair, requests[1]);
  }
}

void BareLoop::call(std::size_t request_bytes) {
  ibv_sge piece = transport::piece_of(*client_.region, client_.buffer.bytes().first(request_bytes));
  ibv_send_wr request = transport::send_request({&piece, 1});
  request.send_flags = IBV_SEND_SIGNALED | inline_flag(piece);
  post(*client_.pair, request);
  while (!client_.poll()) {
  }
  client_.post_receive();
}

}  // namespace dspark::bench
