#include "transport/rdma/rdma_service.hpp"

#include <list>

#include "base/log.hpp"
#include "transport/rdma/cm.hpp"
#include "transport/rdma/rdma_connection.hpp"

namespace dspark::transport {
namespace {

using namespace std::chrono_literals;

constexpr int kBacklog = 64;
constexpr int kEventsPerTurn = 32;
constexpr Duration kRetryInterval = 500ms;

class VerbsService final : public RdmaService {
 public:
  VerbsService(const NetworkOptions& options, MessageLimits limits, std::vector<MutableBytes> buffers)
      : options_(options), allow_(options.allow), limits_(limits), domains_(std::move(buffers)) {}

  std::vector<Scheme> offer(const SocketAddress& address) override {
    const std::vector<RdmaPort> ports = list_rdma_ports();
    std::vector<Scheme> schemes;
    std::string no_ofl;
    try {
      register_for_ofl(ports, address);
      schemes.push_back(Scheme::o1rdma);
    } catch (const std::runtime_error& error) {
      // Only InfiniBand and iWARP are expected to do without a GID for the address.
      if (options_.gid_index || address.is_loopback()) throw;
      no_ofl = error.what();
    }
    try {
      listen(listeners_.emplace_back(Listener{address, nullptr}));
      schemes.push_back(Scheme::rdma);
    } catch (const std::runtime_error& error) {
      listeners_.pop_back();
      if (schemes.empty()) throw std::runtime_error(no_ofl);
      log::warn("rdma:// is not served on {}: {}", address.text(), error.what());
    }
    return schemes;
  }

  std::unique_ptr<Connection> accept_ofl(Socket& socket, const std::string& peer, const ofl::Hello& hello) override {
    // Looked up afresh, because a link flap or an address change moves GIDs.
    const GidChoice local = choose(list_rdma_ports(), SocketAddress::local_of(socket.fd()));
    return make_ofl_rdma_connection(socket, peer, hello, domains_.named(local.port.device), local,
                                    options_.traffic_class);
  }

  [[nodiscard]] int event_fd() const override { return channel_ ? channel_->fd() : -1; }
  [[nodiscard]] Time next_retry() const override { return next_retry_; }

  std::vector<std::unique_ptr<Connection>> handle_events() override {
    std::vector<std::unique_ptr<Connection>> arrivals;
    for (int i = 0; channel_ && i < kEventsPerTurn; ++i) {
      const auto event = channel_->next_event();
      if (!event) break;
      if (event->type != RDMA_CM_EVENT_CONNECT_REQUEST) {
        handle_change(*event);
      } else if (auto connection = answer_request(*event)) {
        arrivals.push_back(std::move(connection));
      }
    }
    if (Clock::now() >= next_retry_) listen_again();
    return arrivals;
  }

 private:
  struct Listener {
    SocketAddress address;
    /// Null while the address or its device is away.
    Owned<rdma_cm_id> id;
  };

  [[nodiscard]] GidChoice choose(const std::vector<RdmaPort>& ports, const SocketAddress& local) const {
    return choose_gid(ports, local.ip(), options_.rdma_device, options_.gid_index);
  }

  void register_for_ofl(const std::vector<RdmaPort>& ports, const SocketAddress& address) {
    if (!address.is_wildcard()) {
      domains_.named(choose(ports, address).port.device);
    } else if (!options_.rdma_device.empty()) {
      domains_.named(options_.rdma_device);
    } else {
      for (const RdmaPort& port : ports) domains_.named(port.device);
    }
    if (std::none_of(ports.begin(), ports.end(), [](const RdmaPort& port) { return port.is_ethernet; })) {
      throw std::runtime_error("o1rdma:// needs RoCE v2");
    }
  }

  std::shared_ptr<const Domain> domain_for(const rdma_cm_id& id) {
    if (!options_.rdma_device.empty() && options_.rdma_device != device_name(id.verbs)) {
      throw std::runtime_error(
          fmt::format("the address is on {}, not on {}", device_name(id.verbs), options_.rdma_device));
    }
    return domains_.of(id.verbs);
  }

  void listen(Listener& listener) {
    if (!channel_) channel_.emplace();
    Owned<rdma_cm_id> id = channel_->make_id();
    int only_this_family = 1;
    rdma_set_option(id.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only_this_family, sizeof only_this_family);
    // Accepted connections inherit it.
    rdma_set_option(id.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &options_.traffic_class,
                    sizeof options_.traffic_class);
    check(rdma_bind_addr(id.get(), listener.address.get()), "rdma_bind_addr");
    if (id->verbs != nullptr) {
      domain_for(*id);
    } else if (!options_.rdma_device.empty()) {
      domains_.named(options_.rdma_device);
    } else {
      for (ibv_context* device : open_devices()) domains_.of(device);
    }
    check(rdma_listen(id.get(), kBacklog), "rdma_listen");
    listener.id = std::move(id);
  }

  void listen_again() {
    next_retry_ = kNever;
    for (Listener& listener : listeners_) {
      if (listener.id) continue;
      try {
        listen(listener);
        log::info("rdma://{} is served again", listener.address.text());
      } catch (const std::runtime_error&) {
        next_retry_ = Clock::now() + kRetryInterval;
      }
    }
  }

  std::unique_ptr<Connection> answer_request(const cm::Event& event) {
    Owned<rdma_cm_id> id(event.id);
    const SocketAddress peer(rdma_get_peer_addr(id.get()));
    try {
      if (!allow_.allows(peer.ip())) throw std::runtime_error("no --allow network has it");
      if (!event.data) throw std::runtime_error("it is not an rdma:// client of this protocol");
      const MessageLimits asked = event.data->limits;
      if (asked.request_bytes > limits_.request_bytes || asked.reply_bytes > limits_.reply_bytes) {
        throw std::runtime_error("it asks for larger messages than this worker's geometry needs");
      }
      auto domain = domain_for(*id);
      return make_cm_connection(std::move(id), peer.text(), asked, std::move(domain));
    } catch (const std::runtime_error& error) {
      log_refusal_("refused rdma://{}: {}", peer.text(), error.what());
      const cm::ConnectData ours{.limits = limits_};
      if (id) rdma_reject(id.get(), &ours, sizeof ours);
      return nullptr;
    }
  }

  /// Anything but "established" means the end of a connection, or that a listener's address or device went away.
  void handle_change(const cm::Event& event) {
    if (event.type == RDMA_CM_EVENT_ESTABLISHED) return;
    if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL) domains_.forget(event.id->verbs);
    if (event.id->context != nullptr) static_cast<Connection*>(event.id->context)->hang_up();
    for (Listener& listener : listeners_) {
      if (listener.id.get() != event.id) continue;
      log::warn("rdma://{} is not served for now: {}", listener.address.text(), rdma_event_str(event.type));
      listener.id.reset();
      next_retry_ = Clock::now() + kRetryInterval;
    }
  }

  NetworkOptions options_;
  AllowList allow_;
  MessageLimits limits_;
  std::optional<cm::Channel> channel_;
  std::list<Listener> listeners_;
  Domains domains_;
  Time next_retry_ = kNever;
  log::Limited log_refusal_{log::Level::warn};
};

}  // namespace

std::unique_ptr<RdmaService> make_rdma_service(const NetworkOptions& options, MessageLimits limits,
                                               std::vector<MutableBytes> buffers) {
  return std::make_unique<VerbsService>(options, limits, std::move(buffers));
}

}  // namespace dspark::transport
