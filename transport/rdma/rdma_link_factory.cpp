#include <fmt/format.h>

#include "transport/client/handshake.hpp"
#include "transport/rdma/medium.hpp"
#include "transport/rdma/rdma_link.hpp"

namespace dspark::transport {
namespace {

int remaining_ms(const Deadline& deadline) {
  return static_cast<int>(std::clamp<std::int64_t>(whole_ms(deadline.at - Clock::now()), 1, 60'000));
}

/// Opening devices and pinning memory happen once and can be slow. Counted against a bare endpoint's short deadline,
/// they would leave it on TCP.
template <typename Work>
auto extending_deadline(Deadline& deadline, Work work) {
  const Time began = Clock::now();
  auto result = work();
  if (deadline.at != kNever) deadline.at += Clock::now() - began;
  return result;
}

/// Waits for the next event, and throws unless it is the one expected.
cm::Event await(const cm::Channel& channel, rdma_cm_event_type expected, std::string_view step,
                const Deadline& deadline) {
  std::optional<cm::Event> event;
  while (!(event = channel.next_event())) {
    if (!deadline.wait_for({channel.fd(), POLLIN, 0})) throw std::runtime_error(fmt::format("{} timed out", step));
  }
  if (event->type == expected) return *event;
  if (event->type != RDMA_CM_EVENT_REJECTED) {
    throw std::runtime_error(fmt::format("{} gave {} ({}); is the address on an RDMA interface at both ends?", step,
                                         rdma_core().rdma_event_str(event->type), event->status));
  }
  throw std::runtime_error(event->data ? "refused: " + event->reason : "rejected (is a worker serving rdma:// there?)");
}

class RdmaLinkFactory final : public LinkFactory {
 public:
  RdmaLinkFactory(Endpoint endpoint, const LinkShape& shape)
      : endpoint_(std::move(endpoint)),
        shape_(shape),
        domains_({{const_cast<std::byte*>(shape.piece_memory.data()), shape.piece_memory.size()}}) {}

  std::unique_ptr<Link> dial(Scheme scheme, const SocketAddress& worker, const Deadline& deadline) override {
    domains_.drop_removed();
    list_device_names();  // Without a device, says so before troubling the worker.
    return scheme == Scheme::o1rdma ? dial_ofl(worker, deadline) : dial_cm(worker, deadline);
  }

 private:
  std::unique_ptr<RdmaLink> make_link(RdmaLink::SetupChannel setup, std::string_view device, Deadline& deadline) {
    const auto domain = extending_deadline(deadline, [&] { return domains_.named(device); });
    return std::make_unique<RdmaLink>(std::move(setup), domain, shape_);
  }

  std::unique_ptr<Link> dial_ofl(const SocketAddress& worker, Deadline deadline) {
    Socket socket = connect_socket(endpoint_, worker, deadline);
    const Ip ip = SocketAddress::local_of(socket.fd()).ip();
    const GidChoice local =
        extending_deadline(deadline, [&] { return domains_.find_gid(ip, endpoint_.device, endpoint_.gid_index); });
    auto link = make_link({std::move(socket), {}, nullptr}, local.port.device, deadline);
    const ofl::QueuePairAddress ours = link->pair().bind(local, IBV_ACCESS_REMOTE_WRITE);
    link->post_receive();
    const ofl::Handshake hello = ofl::make_hello(ofl::Backend::rdma, shape_.service, shape_.limits, ours);
    link->pair().connect(shake_hands(link->setup().socket, hello, deadline).queue_pair, endpoint_.priority);
    return link;
  }

  [[nodiscard]] RdmaLink::SetupChannel find_route(SocketAddress worker, const Deadline& deadline) {
    if (worker.is_loopback()) throw NoRoute("a loopback address has no RDMA device");
    RdmaLink::SetupChannel setup{{}, cm::Channel(), nullptr};
    setup.id = setup.channel->make_id();
    rdma_cm_id& id = *setup.id;
    check(rdma_core().rdma_resolve_addr(&id, endpoint_.bind ? endpoint_.bind->get() : nullptr, worker.get(),
                                        remaining_ms(deadline)),
          "finding the RDMA device for the address");
    await(*setup.channel, RDMA_CM_EVENT_ADDR_RESOLVED, "resolving the address", deadline);
    if (!endpoint_.device.empty() && endpoint_.device != device_name(id.verbs)) {
      throw std::runtime_error(fmt::format("the route is through {}, not {}; give bind= an address of that device",
                                           device_name(id.verbs), endpoint_.device));
    }
    if (const std::uint8_t tos = endpoint_.priority.traffic_class; tos != 0)
      cm::set_option(id, RDMA_OPTION_ID_TOS, tos);
    check(rdma_core().rdma_resolve_route(&id, remaining_ms(deadline)), "rdma_resolve_route");
    await(*setup.channel, RDMA_CM_EVENT_ROUTE_RESOLVED, "resolving the route", deadline);
    return setup;
  }

  [[nodiscard]] Token fetch_token(const SocketAddress& worker, const Deadline& deadline) const {
    const ofl::Handshake ask = ofl::make_hello(ofl::Backend::rdma_token, shape_.service, shape_.limits, {});
    return load<Token>(bytes_of(shake_hands(connect_socket(endpoint_, worker, deadline), ask, deadline).text));
  }

  std::unique_ptr<Link> dial_cm(const SocketAddress& worker, Deadline deadline) {
    RdmaLink::SetupChannel setup = find_route(worker, deadline);
    rdma_cm_id& id = *setup.id;
    auto link = make_link(std::move(setup), device_name(id.verbs), deadline);
    QueuePair& pair = link->pair();
    pair.bind(id);
    link->post_receive();
    const Token token = endpoint_.key ? fetch_token(worker, deadline) : Token{};
    const cm::Greeting data{{.limits = shape_.limits, .mtu = pair.mtu()}, token.clients};
    rdma_conn_param parameters = cm::connection_parameters(data, pair.number());
    check(rdma_core().rdma_connect(&id, &parameters), "rdma_connect");

    const cm::Event answer = await(*link->setup().channel, RDMA_CM_EVENT_CONNECT_RESPONSE, "connecting", deadline);
    if (!answer.data) throw std::runtime_error("the peer is not an rdma:// worker");
    if (endpoint_.key && !secrets_equal(answer.proof, token.workers)) {
      throw std::runtime_error("the peer that answered is not the worker that has the key");
    }
    pair.connect(id, answer.data->mtu, endpoint_.priority);
    check(rdma_core().rdma_establish(&id), "rdma_establish");
    return link;
  }

  Endpoint endpoint_;
  LinkShape shape_;
  Domains domains_;
};

}  // namespace

std::unique_ptr<LinkFactory> make_rdma_link_factory(const Endpoint& endpoint, const LinkShape& shape) {
  return std::make_unique<RdmaLinkFactory>(endpoint, shape);
}

}  // namespace dspark::transport
