#include "transport/rdma/medium.hpp"

#include "base/log.hpp"
#include "dspark/error.hpp"
#include "transport/medium.hpp"
#include "transport/rdma/gid_table.hpp"

namespace dspark::transport {
namespace {

constexpr std::array<SchemeInfo, 2> kRdmaSchemes = {{
    {.id = Scheme::o1rdma, .name = "o1rdma", .preference = 20, .needs_probe = true, .bypasses_tls = true},
    {.id = Scheme::rdma, .name = "rdma", .preference = 30, .needs_probe = true, .bypasses_tls = true},
}};

/// Applies the `rdma` option: RDMA is off, or served where it works, or must work.
class OptionalRdma final : public Acceptor {
 public:
  explicit OptionalRdma(const NetworkOptions& options)
      : required_(requires_rdma(options)),
        verbs_(options.rdma == RdmaUse::off ? nullptr : make_verbs_acceptor(options)) {}

  void check_address(const SocketAddress& address) override {
    if (required_) offer(address);
  }

  void open(MessageLimits limits, const std::vector<MutableBytes>& buffers) override {
    if (verbs_) verbs_->open(limits, buffers);
  }

  Offer offer(const SocketAddress& address) override {
    try {
      return verbs_ ? verbs_->offer(address) : Offer{};
    } catch (const GidError& error) {
      return do_without(address, error, required_ ? describe_gids(list_rdma_ports()) : "");
    } catch (const std::runtime_error& error) {
      return do_without(address, error, "");
    }
  }

  std::unique_ptr<Connection> accept(const GreetedPeer& peer) override {
    const ofl::Backend backend = peer.hello ? peer.hello->backend : ofl::Backend::tcp;
    if (backend != ofl::Backend::rdma && backend != ofl::Backend::rdma_token) return nullptr;
    if (!verbs_) throw std::runtime_error("RDMA is off on this worker; use o1tcp://");
    return verbs_->accept(peer);
  }

  [[nodiscard]] int event_fd() const override { return verbs_ ? verbs_->event_fd() : -1; }
  [[nodiscard]] Time next_due() const override { return verbs_ ? verbs_->next_due() : kNever; }
  std::vector<std::unique_ptr<Connection>> handle_events() override {
    return verbs_ ? verbs_->handle_events() : Acceptor::handle_events();
  }

 private:
  [[nodiscard]] Offer do_without(const SocketAddress& address, const std::exception& error,
                                 std::string_view table) const {
    if (required_) throw ConfigError(fmt::format("cannot serve RDMA on {}: {}{}", address.text(), error.what(), table));
    log::info("serving TCP only on {}: {}", address.text(), error.what());
    return {};
  }

  bool required_;
  /// Null if RDMA is off.
  std::unique_ptr<Acceptor> verbs_;
};

std::unique_ptr<Acceptor> make_rdma_acceptor(const NetworkOptions& options) {
  return std::make_unique<OptionalRdma>(options);
}

}  // namespace

Medium rdma_medium() { return {kRdmaSchemes, make_rdma_acceptor, make_rdma_link_factory}; }

}  // namespace dspark::transport
