#include "client/connector.hpp"

#include <fmt/format.h>

#include "protocol/hello.hpp"
#include "protocol/step.hpp"

namespace dspark::client {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstBackoff = 50ms;
constexpr Duration kLastBackoff = 2s;

}  // namespace

transport::LinkShape link_shape(const Geometry& geometry, Bytes window_memory) {
  return {protocol::kServiceName,
          {protocol::request_limit_bytes(geometry), protocol::reply_limit_bytes(geometry)},
          protocol::kMaxStepPrefixBytes,
          window_memory,
          geometry.max_slots};
}

std::optional<protocol::Header> reply_header(Bytes reply, const protocol::Header& request) {
  const auto header = protocol::parse_header(reply, reply.size());
  const bool answers =
      header && header->op == request.op && header->seq == request.seq && header->session == request.session;
  return answers ? header : std::nullopt;
}

Connector::Connector(const ClientOptions& options, Dial dial, std::uint64_t seed)
    : options_(options), dial_(std::move(dial)), random_(seed) {}

void Connector::take_over(Session session) {
  session_ = std::move(session);
  session_.link.reset();
  backoff_ = {};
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
    backoff_ = std::clamp(2 * backoff_, kFirstBackoff, kLastBackoff);
    // The jitter only shortens, so the longest pause stays a bound.
    attempt.pause = Duration{std::uniform_int_distribution(backoff_.count() * 3 / 4, backoff_.count())(random_)};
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
  if (request_bytes < protocol::kMaxStepPrefixBytes + geometry.window * geometry.row_bytes()) {
    give_up("max_req is too small for one window; raise it or leave it out");
  }

  std::vector<std::byte> message = protocol::make_hello(options_.spec, options_.mode, options_.name);
  const protocol::Header request{.op = protocol::Op::hello,
                                 .seq = ++session_.last_seq,
                                 .session = session_.id,
                                 .body_bytes = static_cast<std::uint32_t>(message.size())};
  message.insert(message.begin(), bytes_of(request).begin(), bytes_of(request).end());
  const Bytes reply = link.call({static_cast<std::uint16_t>(request.op), request.seq, message, {}},
                                {Clock::now() + options_.connect_timeout, cancel_fd});

  const auto header = reply_header(reply, request);
  if (!header) throw std::runtime_error("the reply to HELLO is not dspark-v1");
  const bool described = header->body_bytes == sizeof(protocol::HelloReply);
  const auto worker = described ? load<protocol::HelloReply>(reply, sizeof request) : protocol::HelloReply{};
  const std::string mismatch = described ? protocol::describe_mismatch(worker, options_.spec, options_.mode) : "";
  if (is_fatal(header->status)) {
    give_up(fmt::format("HELLO was refused with {}: {}", to_string(header->status),
                        mismatch.empty() ? "the worker's log names the field" : mismatch));
  }
  if (header->status == FrameStatus::stale_seq) session_.id = 0;
  if (header->status != FrameStatus::ok || !described) {
    throw std::runtime_error(fmt::format("HELLO was answered {}", to_string(header->status)));
  }
  if (!mismatch.empty()) give_up(mismatch);
  session_.row_limit = static_cast<std::uint32_t>(
      std::min<std::size_t>(worker.max_rows, (request_bytes - protocol::kMaxStepPrefixBytes) / geometry.row_bytes()));
}

}  // namespace dspark::client
