#include "transport/rdma/cm.hpp"

#include "base/fd.hpp"
#include "base/text.hpp"

namespace dspark::transport::cm {

Channel::Channel()
    : channel_(own(rdma_core().rdma_create_event_channel(), "opening /dev/infiniband/rdma_cm (is rdma_ucm loaded?)")) {
  set_nonblocking(fd());
}

Owned<rdma_cm_id> Channel::make_id() const {
  rdma_cm_id* id = nullptr;
  check(rdma_core().rdma_create_id(channel_.get(), &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
  return Owned<rdma_cm_id>(id);
}

std::optional<Event> Channel::next_event() const {
  rdma_cm_event* raw = nullptr;
  if (rdma_core().rdma_get_cm_event(channel_.get(), &raw) != 0) return {};
  const Owned<rdma_cm_event> owner(raw);
  Event event{raw->event, raw->status, raw->id, {}, {}};
  const Bytes sent(static_cast<const std::byte*>(raw->param.conn.private_data), raw->param.conn.private_data_len);
  // RoCE and InfiniBand pad what was sent with zeros, to more than this.
  if (sent.size() < sizeof(Greeting) || load<ConnectData>(sent).magic != ConnectData{}.magic) return event;
  event.data = load<ConnectData>(sent);
  event.proof = load<Greeting>(sent).proof;
  if (event.type == RDMA_CM_EVENT_REJECTED && sent.size() >= sizeof(Rejection)) {
    event.reason = printable(unpadded(load<Rejection>(sent).reason));
  }
  return event;
}

rdma_conn_param connection_parameters(const Greeting& greeting, std::uint32_t queue_pair_number) {
  rdma_conn_param parameters{};
  parameters.qp_num = queue_pair_number;
  parameters.private_data = &greeting;
  parameters.private_data_len = sizeof greeting;
  parameters.retry_count = 7;
  parameters.rnr_retry_count = 7;
  return parameters;
}

}  // namespace dspark::transport::cm
