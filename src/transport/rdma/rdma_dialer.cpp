#include "transport/rdma/rdma_dialer.hpp"

#include <fmt/core.h>

#include "transport/rdma/rdma_link.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace dspark::transport {
namespace {

int remaining_ms(const Deadline& deadline) {
  return static_cast<int>(std::clamp<std::int64_t>(whole_ms(deadline.at - Clock::now()), 1, 60'000));
}

/// Waits for the next event, and throws unless it is `expected`.
cm::Event await(const cm::Channel& channel, rdma_cm_event_type expected, const Deadline& deadline) {
  std::optional<cm::Event> event;
  while (!(event = channel.next_event())) {
    if (deadline.wait_for({channel.fd(), POLLIN, 0})) continue;
    throw std::runtime_error(fmt::format("no {} in time", rdma_event_str(expected)));
  }
  if (event->type == expected) return *event;
  if (event->type != RDMA_CM_EVENT_REJECTED) {
    throw std::runtime_error(fmt::format("{} ({}); is the address on an RDMA interface at both ends?",
                                         rdma_event_str(event->type), event->status));
  }
  if (!event->data) throw std::runtime_error("rejected (is a worker serving rdma:// there?)");
  throw std::runtime_error(fmt::format("refused (the worker's log says why; its limits are max_req={} and max_resp={})",
                                       event->data->limits.request_bytes, event->data->limits.reply_bytes));
}

class VerbsDialer final : public RdmaDialer {
 public:
  VerbsDialer(Endpoint endpoint, const LinkShape& shape)
      : endpoint_(std::move(endpoint)),
        shape_(shape),
        domains_({{const_cast<std::byte*>(shape.piece_memory.data()), shape.piece_memory.size()}}) {}

  std::unique_ptr<Link> dial(Scheme scheme, const Deadline& deadline) override {
    open_devices();  // Without a device, says so before troubling the worker.
    return scheme == Scheme::o1rdma ? dial_ofl(deadline) : dial_cm(deadline);
  }

 private:
  std::unique_ptr<Link> dial_ofl(const Deadline& deadline) {
    Socket socket = connect_socket(endpoint_, deadline);
    const GidChoice local =
        choose_gid(list_rdma_ports(), SocketAddress::local_of(socket.fd()).ip(), endpoint_.device, endpoint_.gid_index);
    auto link = std::make_unique<RdmaLink>(RdmaLink::Tether{std::move(socket), {}, nullptr},
                                           domains_.named(local.port.device), shape_);
    const ofl::QueuePairAddress ours = link->pair().bind(local, IBV_ACCESS_REMOTE_WRITE);
    link->post_receive();
    const ofl::Handshake hello = ofl::make_hello(ofl::Backend::rdma, shape_.service, shape_.limits, ours);
    link->pair().connect(shake_hands(link->tether().socket, hello, deadline).queue_pair, 0);
    return link;
  }

  std::unique_ptr<Link> dial_cm(const Deadline& deadline) {
    RdmaLink::Tether tether{{}, cm::Channel(), nullptr};
    tether.id = tether.channel->make_id();
    rdma_cm_id* const id = tether.id.get();
    SocketAddress worker = endpoint_.worker.resolve().front();
    if (worker.is_loopback()) throw std::runtime_error("a loopback address has no RDMA device");
    check(rdma_resolve_addr(id, endpoint_.bind ? endpoint_.bind->get() : nullptr, worker.get(), remaining_ms(deadline)),
          "finding the RDMA device for the address");
    await(*tether.channel, RDMA_CM_EVENT_ADDR_RESOLVED, deadline);
    if (!endpoint_.device.empty() && endpoint_.device != device_name(id->verbs)) {
      throw std::runtime_error(fmt::format("the route is through {}, not {}; give bind= an address of that device",
                                           device_name(id->verbs), endpoint_.device));
    }
    // By default a lost packet is sent again only after a second or so.
    std::uint8_t ack_timeout = 14;
    rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &ack_timeout, sizeof ack_timeout);
    check(rdma_resolve_route(id, remaining_ms(deadline)), "rdma_resolve_route");
    await(*tether.channel, RDMA_CM_EVENT_ROUTE_RESOLVED, deadline);

    auto link = std::make_unique<RdmaLink>(std::move(tether), domains_.of(id->verbs), shape_);
    link->post_receive();
    const cm::ConnectData data{.limits = shape_.limits};
    rdma_conn_param parameters = cm::connection_parameters(data);
    check(rdma_connect(id, &parameters), "rdma_connect");
    if (!await(*link->tether().channel, RDMA_CM_EVENT_ESTABLISHED, deadline).data) {
      throw std::runtime_error("the peer is not an rdma:// worker");
    }
    link->pair().shorten_rnr_timer();
    return link;
  }

  Endpoint endpoint_;
  LinkShape shape_;
  Domains domains_;
};

}  // namespace

std::unique_ptr<RdmaDialer> make_rdma_dialer(const Endpoint& endpoint, const LinkShape& shape) {
  return std::make_unique<VerbsDialer>(endpoint, shape);
}

}  // namespace dspark::transport
