// cm_rdma_peer HOST PORT [FAULT]: an rdma:// client, with the queue pair left to librdmacm. See peer.h.
#include <rdma/rdma_cma.h>

#include "peer.h"

struct connect_data {
  char magic[4];
  uint32_t max_request, max_reply, mtu;
};

static uint8_t request[kMaxRequest];
static uint8_t replies[2][kMaxReply];

static struct rdma_event_channel* channel;
static struct rdma_cm_id* id;
static struct ibv_cq* cq;
static struct ibv_mr* replies_mr;

static struct connect_data await_event(enum rdma_cm_event_type expected) {
  struct rdma_cm_event* event;
  require(!rdma_get_cm_event(channel, &event), "get an event");
  require(event->event == expected, rdma_event_str(event->event));
  struct connect_data data = {0};
  if (event->param.conn.private_data_len >= sizeof data) memcpy(&data, event->param.conn.private_data, sizeof data);
  rdma_ack_cm_event(event);
  return data;
}

static void create_queue_pair(struct sockaddr_in worker) {
  channel = rdma_create_event_channel();
  require(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), "create the id");
  require(!rdma_resolve_addr(id, NULL, (struct sockaddr*)&worker, kPatienceSeconds * 1000), "resolve the address");
  await_event(RDMA_CM_EVENT_ADDR_RESOLVED);
  require(!rdma_resolve_route(id, kPatienceSeconds * 1000), "resolve the route");
  await_event(RDMA_CM_EVENT_ROUTE_RESOLVED);

  cq = ibv_create_cq(id->verbs, 16, NULL, NULL, 0);
  struct ibv_qp_init_attr shape = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1, 0}};
  require(cq && !rdma_create_qp(id, NULL, &shape), "create the queue pair");
  replies_mr = ibv_reg_mr(id->pd, replies, sizeof replies, IBV_ACCESS_LOCAL_WRITE);
  require(replies_mr, "register memory");
}

static void handshake(void) {
  struct ibv_port_attr port;
  require(!ibv_query_port(id->verbs, id->port_num, &port), "query the port");
  struct connect_data mine = {{'D', 'S', 'R', '1'}, request_limit(), kMaxReply, port.active_mtu};
  if (has_fault("bad-magic")) mine.magic[0] = 'X';
  if (has_fault("bad-mtu")) mine.mtu = 6;
  struct rdma_conn_param parameters = {.private_data = &mine, .private_data_len = sizeof mine, .retry_count = 7};
  require(!rdma_connect(id, &parameters), "connect");
  const struct connect_data granted = await_event(RDMA_CM_EVENT_ESTABLISHED);
  require(!memcmp(&granted, &mine, sizeof mine), "the worker grants what was asked, on a port with the same MTU");
}

static void send_request(uint32_t length, int copy) {
  struct ibv_sge into = {(uintptr_t)replies[copy], kMaxReply, replies_mr->lkey};
  struct ibv_recv_wr* bad_receive;
  require(!ibv_post_recv(id->qp, &(struct ibv_recv_wr){.sg_list = &into, .num_sge = 1}, &bad_receive),
          "post the receive");
  struct ibv_sge from = outgoing_piece(id->pd, request, length);
  struct ibv_send_wr* bad_send;
  struct ibv_send_wr send = {
      .sg_list = &from, .num_sge = length ? 1 : 0, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
  require(!ibv_post_send(id->qp, &send, &bad_send), "post the request");
}

/// Gives the length of the last.
static uint32_t await_replies(int count) {
  uint32_t length = 0;
  for (int pending = 2 * count; pending > 0; --pending) {
    const struct ibv_wc done = next_completion(cq, channel->fd);
    require(done.opcode == IBV_WC_SEND || done.opcode == IBV_WC_RECV, "the reply is a SEND");
    if (done.opcode == IBV_WC_RECV) length = done.byte_len;
  }
  return length;
}

int main(int argc, char** argv) {
  require(argc > 2, "usage: cm_rdma_peer HOST PORT [FAULT]");
  if (argc > 3) fault = argv[3];
  create_queue_pair(parse_address(argv[1], argv[2]));
  handshake();
  announce_connected();
  const int copies = copies_in_flight();
  for (uint32_t length; read_message(request, &length);) {
    for (int copy = 0; copy < copies; ++copy) send_request(length, copy);
    length = await_replies(copies);
    write_out(&length, sizeof length);
    write_out(replies[copies - 1], length);
  }
  return 0;
}
