#include "transport/client/dialer.hpp"

#include <fmt/format.h>

#include "transport/wire/ofl.hpp"

namespace dspark::transport {
namespace {

void require_echo(Link& link, const Deadline& deadline) {
  constexpr std::uint64_t kPayload = 0;
  link.call({.op = ofl::kEchoOp, .prefix = bytes_of(kPayload)}, deadline);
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
      if (endpoint_.scheme ? endpoint_.scheme == scheme.id : scheme.preference > 0)
        routes_.push_back({scheme, factory});
    }
  }
  std::ranges::sort(routes_, std::greater{}, [](const Route& route) { return route.scheme.preference; });
}

Dialed Dialer::dial(Duration timeout, int cancel_fd) {
  std::string failures;
  for (const Route& route : routes_) {
    if (!endpoint_.scheme && route.scheme.may_reach != nullptr && !route.scheme.may_reach(endpoint_)) continue;
    const std::string name = fmt::format("{}://{}", route.scheme.name, endpoint_.worker.text());
    // A fabric that swallows packets must not hold up the fallback for long.
    const Duration share = &route == &routes_.back() ? timeout : timeout / 5;
    try {
      auto link = route.factory->dial(route.scheme.id, {Clock::now() + share, cancel_fd});
      if (route.scheme.needs_echo && !endpoint_.scheme) require_echo(*link, {Clock::now() + share, cancel_fd});
      return {std::move(link), failures.empty() ? name : fmt::format("{} ({})", name, failures)};
    } catch (const std::runtime_error& error) {
      failures += fmt::format("{}{}: {}", failures.empty() ? "" : "; ", name, error.what());
    }
  }
  throw std::runtime_error(failures);
}

}  // namespace dspark::transport
