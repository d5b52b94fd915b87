#include "client/connector.hpp"

#include <fmt/format.h>

#include "client/recovery.hpp"
#include "protocol/step.hpp"

namespace dspark::client {

Connector::Connector(const ClientOptions& options, Dial dial, std::uint64_t seed)
    : options_(options), dial_(std::move(dial)), random_(seed) {}

void Connector::take_over(Session session) {
  session_ = std::move(session);
  session_.link.reset();
  session_.worker_was_unreachable = false;
}

Duration Connector::pause() {
  // The jitter only shortens, so the longest pause stays a bound.
  const Duration::rep longest = Recovery::backoff(session_.failed_connections).count();
  return Duration{std::uniform_int_distribution(longest * 3 / 4, longest)(random_)};
}

Connector::Attempt Connector::attempt(int cancel_fd) {
  while (session_.id == 0) session_.id = static_cast<std::uint32_t>(random_());
  Attempt attempt;
  try {
    transport::Dialed dialed = dial_();
    attempt.detail = std::move(dialed.description);
    greet(*dialed.link, cancel_fd, attempt);
    session_.link = std::move(dialed.link);
    attempt.session = std::exchange(session_, {});
  } catch (const std::exception& error) {
    attempt.detail = attempt.detail.empty() ? error.what() : fmt::format("{}: {}", attempt.detail, error.what());
    session_.worker_was_unreachable = true;
    ++session_.failed_connections;
  }
  return attempt;
}

void Connector::greet(transport::Link& link, int cancel_fd, Attempt& attempt) {
  const auto give_up = [&](const std::string& cause) {
    attempt.fatal = true;
    throw std::runtime_error(cause);
  };
  const Geometry& geometry = options_.spec.geometry;
  const std::size_t request_bytes = link.limits().request_bytes;
  const std::size_t prefix_bytes = protocol::max_step_prefix_bytes(geometry.max_slots);
  if (request_bytes < prefix_bytes + geometry.row_bytes())
    give_up("max_req is too small for one row; raise it or leave it out");

  std::vector<std::byte> message =
      protocol::make_hello(options_.spec, options_.mode, options_.name, protocol::kAllExtensions);
  const protocol::Header request{.op = protocol::Op::hello,
                                 .seq = ++session_.last_seq,
                                 .session = session_.id,
                                 .body_bytes = static_cast<std::uint32_t>(message.size())};
  message.insert(message.begin(), bytes_of(request).begin(), bytes_of(request).end());
  const Bytes reply = link.call({static_cast<std::uint16_t>(request.op), request.seq, message, {}},
                                {Clock::now() + options_.connect_timeout, cancel_fd});

  const auto header = reply_header(reply, request);
  if (!header) throw std::runtime_error("the reply to HELLO is not dspark-v1");
  const Bytes body = reply.subspan(sizeof request);
  const bool described = body.size() >= sizeof(protocol::HelloReply);
  const auto worker = described ? load<protocol::HelloReply>(body) : protocol::HelloReply{};
  if (is_fatal(header->status)) {
    const std::string cause = described ? explain_refusal(link, worker, cancel_fd) : "";
    give_up(fmt::format("HELLO was refused with {}: {}", to_string(header->status),
                        cause.empty() ? "the worker's log names the field" : cause));
  }
  if (header->status == FrameStatus::stale_seq) session_.id = 0;
  if (header->status != FrameStatus::ok || !described) {
    throw std::runtime_error(fmt::format("HELLO was answered {}", to_string(header->status)));
  }
  if (const std::string mismatch = protocol::describe_mismatch(worker, options_.spec, options_.mode);
      !mismatch.empty()) {
    give_up(mismatch);
  }

  const bool extended = body.size() >= sizeof worker + sizeof(protocol::ExtensionsReply);
  const auto extensions = extended ? load<protocol::ExtensionsReply>(body, sizeof worker) : protocol::ExtensionsReply{};
  session_.may_release = (extensions.granted & protocol::kReleases) != 0;
  session_.windows_kept.reset();
  if ((extensions.granted & protocol::kKeptWindows) != 0) session_.windows_kept = extensions.windows_kept == 1;
  session_.row_limit = static_cast<std::uint32_t>(
      std::min<std::size_t>(geometry.max_rows, (request_bytes - prefix_bytes) / geometry.row_bytes()));
}

/// The reply to a HELLO has only some of the fields, so a worker that can tell them all is asked.
std::string Connector::explain_refusal(transport::Link& link, const protocol::HelloReply& reply, int cancel_fd) const {
  std::optional<protocol::Offer> offer;
  try {
    offer = ask_offer(link, {Clock::now() + options_.connect_timeout, cancel_fd});
  } catch (const std::runtime_error&) {
    // The refusal stands, with less said about it.
  }
  return offer && reply.protocol == protocol::kVersion
             ? protocol::describe_mismatch(*offer, options_.spec, options_.mode)
             : protocol::describe_mismatch(reply, options_.spec, options_.mode);
}

}  // namespace dspark::client
