#include "transport/client/dialer.hpp"

#include <fmt/format.h>

#include "transport/wire/ofl.hpp"

namespace dspark::transport {
namespace {

void require_full_packets(Link& link, Bytes probe, const Deadline& deadline) try {
  // Limits that are too small for it also keep the link's own packets small.
  if (probe.size() > std::min(link.limits().request_bytes, link.limits().reply_bytes)) return;
  link.call({.op = ofl::kEchoOp, .prefix = probe}, deadline);
} catch (const std::runtime_error& error) {
  throw std::runtime_error(
      fmt::format("it connects, but a full packet does not pass ({}); check the MTU of the switches", error.what()));
}

}  // namespace

Dialer::Dialer(std::string_view endpoint, const LinkShape& shape, std::shared_ptr<const Key> key)
    : endpoint_(Endpoint::parse(endpoint)), shape_(shape) {
  endpoint_.key = std::move(key);
  shape_.limits = {endpoint_.max_request_bytes.value_or(shape.limits.request_bytes),
                   endpoint_.max_reply_bytes.value_or(shape.limits.reply_bytes)};
  for (const Medium& medium : media()) {
    const std::shared_ptr factory = medium.make_link_factory(endpoint_, shape_);
    for (const SchemeInfo& scheme : medium.schemes) {
      const bool is_candidate = scheme.preference > 0 && !(endpoint_.key && scheme.bypasses_tls);
      if (endpoint_.scheme ? endpoint_.scheme == scheme.id : is_candidate) routes_.push_back({scheme, factory});
    }
  }
  std::ranges::sort(routes_, std::greater{}, [](const Route& route) { return route.scheme.preference; });
}

Dialed Dialer::dial(Duration timeout, int cancel_fd) {
  const std::vector<SocketAddress> addresses = endpoint_.worker.resolve();
  std::string failures;
  for (const Route& route : routes_) {
    if (!endpoint_.scheme && route.scheme.may_reach != nullptr && !route.scheme.may_reach(endpoint_)) continue;
    const std::string name = fmt::format("{}://{}", route.scheme.name, endpoint_.worker.text());
    // A fabric that swallows packets must not hold up the fallback for long.
    const Duration share = &route == &routes_.back() ? timeout : timeout / 5;
    try {
      return {dial_each(route, addresses, share, cancel_fd),
              failures.empty() ? name : fmt::format("{} ({})", name, failures)};
    } catch (const std::runtime_error& error) {
      failures += fmt::format("{}{}: {}", failures.empty() ? "" : "; ", name, error.what());
    }
  }
  throw std::runtime_error(failures);
}

std::unique_ptr<Link> Dialer::dial_each(const Route& route, const std::vector<SocketAddress>& addresses,
                                        Duration timeout, int cancel_fd) const {
  const Time deadline = Clock::now() + timeout;
  std::string failures;
  std::string no_route;
  auto left = std::ssize(addresses);
  for (const SocketAddress& address : addresses) {
    // An address that drops packets must leave time for those after it.
    const Duration share = (deadline - Clock::now()) / left--;
    try {
      auto link = route.factory->dial(route.scheme.id, address, {Clock::now() + share, cancel_fd});
      if (route.scheme.needs_probe && !endpoint_.scheme)
        require_full_packets(*link, shape_.probe, {Clock::now() + share, cancel_fd});
      return link;
    } catch (const NoRoute& error) {
      no_route = error.what();
    } catch (const std::runtime_error& error) {
      failures += fmt::format("{}{}{}", failures.empty() ? "" : ", and ", error.what(),
                              addresses.size() > 1 ? " at " + address.text() : "");
    }
  }
  throw std::runtime_error(failures.empty() ? no_route : failures);
}

}  // namespace dspark::transport
