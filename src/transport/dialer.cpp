#include "transport/dialer.hpp"

#include <fmt/core.h>

#include "transport/tcp/tcp_link.hpp"

namespace dspark::transport {
namespace {

/// The handshake of o1rdma runs over TCP, so only an echo shows that the fabric carries anything.
void require_echo(Link& link, const Deadline& deadline) {
  constexpr std::uint64_t kPayload = 0;
  link.call({.op = ofl::kEchoOp, .prefix = bytes_of(kPayload)}, deadline);
}

}  // namespace

Dialer::Dialer(std::string_view endpoint, const LinkShape& shape)
    : endpoint_(Endpoint::parse(endpoint)), shape_(shape) {
  shape_.limits = {endpoint_.max_request_bytes.value_or(shape.limits.request_bytes),
                   endpoint_.max_reply_bytes.value_or(shape.limits.reply_bytes)};
  rdma_ = make_rdma_dialer(endpoint_, shape_);
}

Dialed Dialer::dial(Duration timeout, int cancel_fd) {
  const std::vector<Scheme> schemes =
      endpoint_.scheme ? std::vector{*endpoint_.scheme} : std::vector{Scheme::rdma, Scheme::o1rdma, Scheme::o1tcp};
  std::string failures;
  for (const Scheme scheme : schemes) {
    const std::string name = fmt::format("{}://{}", to_string(scheme), endpoint_.worker.text());
    // A fabric that swallows packets must not hold up the fallback for long.
    const Duration share = scheme == schemes.back() ? timeout : timeout / 5;
    try {
      auto link = dial_scheme(scheme, {Clock::now() + share, cancel_fd});
      if (scheme == Scheme::o1rdma && !endpoint_.scheme) require_echo(*link, {Clock::now() + share, cancel_fd});
      return {std::move(link), failures.empty() ? name : fmt::format("{} ({})", name, failures)};
    } catch (const std::runtime_error& error) {
      failures += fmt::format("{}{}: {}", failures.empty() ? "" : "; ", name, error.what());
    }
  }
  throw std::runtime_error(failures);
}

std::unique_ptr<Link> Dialer::dial_scheme(Scheme scheme, const Deadline& deadline) {
  if (scheme == Scheme::tcp || scheme == Scheme::o1tcp) return dial_tcp(scheme, endpoint_, shape_, deadline);
  return rdma_->dial(scheme, deadline);
}

}  // namespace dspark::transport
