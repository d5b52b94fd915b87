// What both ends of rdma:// share: librdmacm's channel and the data that goes with a connection request.
#pragma once

#include <optional>
#include <string>

#include "base/bytes.hpp"
#include "dspark/transport.hpp"
#include "transport/rdma/tokens.hpp"
#include "transport/rdma/verbs.hpp"

namespace dspark::transport::cm {

/// What goes with a request, with its acceptance and, followed by a reason, with its rejection.
struct ConnectData {
  std::array<char, 4> magic = {'D', 'S', 'R', '1'};
  /// What the client asks for, which the worker repeats. A rejection has the worker's own.
  MessageLimits limits;
  /// The sender's port's, as an ibv_mtu. On RoCE, librdmacm would take the client's without asking the worker.
  std::uint32_t mtu = 0;
};
static_assert(sizeof(ConnectData) == 16);

/// What a request or its answer carries. Without a key the proof is zeros.
struct Greeting {
  ConnectData data;
  Proof proof{};
};

struct Rejection {
  ConnectData data;
  std::array<char, 128> reason{};
};
static_assert(sizeof(Rejection) <= 148, "all that InfiniBand carries in a rejection");

/// An event with all that is needed of it copied out, since an id cannot be destroyed until its events are returned.
struct Event {
  rdma_cm_event_type type;
  int status;
  rdma_cm_id* id;
  /// Nothing if the peer is not one of ours.
  std::optional<ConnectData> data;
  std::string reason;
  Proof proof{};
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
rdma_conn_param connection_parameters(const Greeting& greeting, std::uint32_t queue_pair_number);

/// A hint, which old kernels do not know.
template <typename T>
void set_option(rdma_cm_id& id, int option, T value) {
  rdma_core().rdma_set_option(&id, RDMA_OPTION_ID, option, &value, sizeof value);
}

}  // namespace dspark::transport::cm
