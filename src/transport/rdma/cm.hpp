// What both ends of rdma:// share: librdmacm's channel and the data that goes with a connection request.
#pragma once

#include <optional>
#include <string>

#include "base/bytes.hpp"
#include "dspark/transport.hpp"
#include "transport/rdma/verbs.hpp"

namespace dspark::transport::cm {

/// The client's limits in a request, the same in an acceptance, and the worker's own in a rejection.
struct ConnectData {
  std::array<char, 4> magic = {'D', 'S', 'R', '1'};
  MessageLimits limits;
};
static_assert(sizeof(ConnectData) == 12);

/// An event with all that is needed of it copied out, since an id cannot be destroyed until its events are returned.
struct Event {
  rdma_cm_event_type type;
  int status;
  rdma_cm_id* id;
  std::optional<ConnectData> data;
};

class Channel {
 public:
  /// Throws std::runtime_error.
  Channel();

  [[nodiscard]] Owned<rdma_cm_id> make_id() const;
  /// Does not wait.
  [[nodiscard]] std::optional<Event> next_event() const;
  [[nodiscard]] int fd() const { return channel_->fd; }

 private:
  Owned<rdma_event_channel> channel_;
};

/// The parameters of a request or an acceptance. They point to `data`.
rdma_conn_param connection_parameters(const ConnectData& data);

}  // namespace dspark::transport::cm
