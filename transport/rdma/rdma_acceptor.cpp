#include "base/log.hpp"
#include "transport/rdma/cm.hpp"
#include "transport/rdma/medium.hpp"
#include "transport/rdma/rdma_connection.hpp"

namespace dspark::transport {
namespace {

using namespace std::chrono_literals;

constexpr int kBacklog = 64;
constexpr int kEventsPerTurn = 32;
/// The kernel sends no event when an address moves, nor to a wildcard listener when a device goes.
constexpr Duration kSurveyInterval = 1s;

class VerbsAcceptor final : public Acceptor {
 public:
  explicit VerbsAcceptor(const NetworkOptions& options) : options_(options), allow_(options.allow) {}

  void open(MessageLimits limits, const std::vector<MutableBytes>& buffers) override {
    limits_ = limits;
    domains_ = Domains(buffers);
  }

  Offer offer(const SocketAddress& address) override {
    const std::vector<RdmaPort> ports = list_rdma_ports();
    if (address.is_wildcard()) register_for_wildcard(ports);
    std::vector<Scheme> schemes;
    try {
      register_for_ofl(ports, address);
      schemes.push_back(Scheme::o1rdma);
    } catch (const std::runtime_error& error) {
      // Only InfiniBand can do without a GID for the address.
      if (options_.gid_index || address.is_loopback() || std::ranges::none_of(ports, &RdmaPort::is_infiniband)) throw;
      log::info("o1rdma:// is not served on {}: {}", address.text(), error.what());
    }
    try {
      listeners_.push_back({address, listen(address)});
      schemes.push_back(Scheme::rdma);
    } catch (const std::runtime_error& error) {
      if (schemes.empty()) throw;
      log::warn("rdma:// is not served on {}: {}", address.text(), error.what());
    }
    next_survey_ = Clock::now() + kSurveyInterval;
    return {schemes, !domains_.empty()};
  }

  std::unique_ptr<Connection> accept(const GreetedPeer& peer) override {
    if (!peer.hello) return nullptr;
    if (peer.hello->backend == ofl::Backend::rdma_token) {
      issue_token(*peer.socket, *peer.hello);
      return nullptr;
    }
    const GidChoice local =
        domains_.find_gid(SocketAddress::local_of(peer.socket->fd()).ip(), options_.rdma_device, options_.gid_index);
    return make_ofl_rdma_connection(*peer.socket, peer.address, *peer.hello, domains_.named(local.port.device), local,
                                    priority());
  }

  [[nodiscard]] int event_fd() const override { return channel_ ? channel_->fd() : -1; }
  [[nodiscard]] Time next_due() const override { return next_survey_; }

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
    if (Clock::now() >= next_survey_) survey();
    return arrivals;
  }

 private:
  struct Listener {
    SocketAddress address;
    /// Null while the address or its device is gone.
    Owned<rdma_cm_id> id;
  };

  void issue_token(Socket& socket, const ofl::Hello& asked) {
    if (socket.tls() == nullptr) throw std::runtime_error("this worker has no key, so it issues no token");
    ofl::Handshake grant = ofl::make_grant(asked);
    store(std::as_writable_bytes(std::span(grant.hello.text)), 0, tokens_.issue(Clock::now()));
    std::ignore = std::exchange(socket, {}).send_whole(bytes_of(grant));
  }

  [[nodiscard]] Priority priority() const { return {options_.traffic_class, options_.service_level}; }

  /// Registering may fail, so it is tried before any peer asks. Each device charges the memlock limit anew, so of
  /// several, none keeps the buffers until a peer has come through it.
  void register_for_wildcard(const std::vector<RdmaPort>& ports) {
    const std::set<std::string> devices = usable_devices(ports, options_.rdma_device);
    if (devices.size() == 1) domains_.named(*devices.begin());
    if (devices.size() > 1 && domains_.empty()) domains_.try_out(*devices.begin());
    if (devices.empty() && requires_rdma(options_)) {
      throw GidError(fmt::format("no port{} is active and has an address",
                                 options_.rdma_device.empty() ? "" : " of " + options_.rdma_device),
                     "bring the RDMA interface up, and give it one");
    }
  }

  void register_for_ofl(const std::vector<RdmaPort>& ports, const SocketAddress& address) {
    if (!address.is_wildcard()) {
      domains_.named(choose_gid(ports, address.ip(), options_.rdma_device, options_.gid_index).port.device);
    } else if (!has_routable_gid(ports)) {
      throw GidError("no RoCE v2 GID has an IP address", "give the RDMA interface one");
    }
  }

  std::shared_ptr<const Domain> domain_for(const rdma_cm_id& id) {
    if (id.verbs == nullptr) throw std::runtime_error("no RDMA device has the address");
    const std::string_view device = device_name(id.verbs);
    if (!options_.rdma_device.empty() && options_.rdma_device != device) {
      throw std::runtime_error(fmt::format("the address is on {}, not on {}", device, options_.rdma_device));
    }
    return domains_.named(device);
  }

  Owned<rdma_cm_id> bind(SocketAddress address) {
    if (!channel_) channel_.emplace();
    Owned<rdma_cm_id> id = channel_->make_id();
    cm::set_option(*id, RDMA_OPTION_ID_AFONLY, 1);
    check(rdma_core().rdma_bind_addr(id.get(), address.get()), "binding to the address on an RDMA device");
    return id;
  }

  Owned<rdma_cm_id> listen(const SocketAddress& address) {
    Owned<rdma_cm_id> id = bind(address);
    if (!address.is_wildcard()) domain_for(*id);
    check(rdma_core().rdma_listen(id.get(), kBacklog), "rdma_listen");
    return id;
  }

  static void stop_listening(Listener& listener, std::string_view cause) {
    if (listener.id) log::warn("rdma://{} is not served for now: {}", listener.address.text(), cause);
    listener.id.reset();
  }

  /// Lets go of removed devices, and keeps each listener on the device that has its address now.
  void survey() {
    next_survey_ = Clock::now() + kSurveyInterval;
    domains_.drop_removed();
    for (Listener& listener : listeners_) {
      SocketAddress any_port = listener.address;
      any_port.set_port(0);
      try {
        if (listener.id && bind(any_port)->verbs == listener.id->verbs) continue;
        stop_listening(listener, "its address has moved to another device");
        listener.id = listen(listener.address);
        log::info("rdma://{} is served again", listener.address.text());
      } catch (const std::runtime_error& error) {
        stop_listening(listener, error.what());
      }
    }
  }

  std::unique_ptr<Connection> answer_request(const cm::Event& event) {
    Owned<rdma_cm_id> id(event.id);
    const SocketAddress peer(rdma_get_peer_addr(id.get()));
    try {
      if (!allow_.allows(peer.ip())) throw std::runtime_error("it is in no allowed network");
      if (!event.data) throw std::runtime_error("it is not an rdma:// client of this protocol");
      const auto proof = options_.key_file.empty() ? Proof{} : tokens_.redeem(event.proof, Clock::now());
      if (!proof) throw std::runtime_error("it has no token; give it this worker's key file");
      const MessageLimits asked = event.data->limits;
      if (asked.request_bytes > limits_.request_bytes || asked.reply_bytes > limits_.reply_bytes) {
        throw std::runtime_error(fmt::format("max_req={} and max_resp={} exceed this worker's {} and {}",
                                             asked.request_bytes, asked.reply_bytes, limits_.request_bytes,
                                             limits_.reply_bytes));
      }
      return make_cm_connection(id, peer.text(), *event.data, *proof, domain_for(*id), priority());
    } catch (const std::runtime_error& error) {
      log_refusal_("refused rdma://{}: {}", peer.text(), error.what());
      const cm::Rejection rejection{{.limits = limits_}, padded<sizeof cm::Rejection::reason>(error.what())};
      rdma_core().rdma_reject(id.get(), &rejection, sizeof rejection);
      return nullptr;
    }
  }

  /// Anything but "established" means the end of a connection, or that a listener's address or device went away.
  void handle_change(const cm::Event& event) {
    if (event.type == RDMA_CM_EVENT_ESTABLISHED) return;
    if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL || event.type == RDMA_CM_EVENT_ADDR_CHANGE) next_survey_ = {};
    if (event.id->context != nullptr) static_cast<Connection*>(event.id->context)->hang_up();
    for (Listener& listener : listeners_) {
      if (listener.id.get() == event.id) stop_listening(listener, rdma_core().rdma_event_str(event.type));
    }
  }

  NetworkOptions options_;
  AllowList allow_;
  Tokens tokens_;
  MessageLimits limits_;
  std::optional<cm::Channel> channel_;
  std::vector<Listener> listeners_;
  Domains domains_{{}};
  Time next_survey_ = kNever;
  log::Limited log_refusal_{log::Level::warn};
};

}  // namespace

std::unique_ptr<Acceptor> make_verbs_acceptor(const NetworkOptions& options) {
  return std::make_unique<VerbsAcceptor>(options);
}

}  // namespace dspark::transport
