#include "client/messages.hpp"

#include <fmt/format.h>

#include "protocol/spec_json.hpp"
#include "protocol/step.hpp"

namespace dspark::client {
namespace {

struct LongPing {
  protocol::Header header{.op = protocol::Op::ping, .body_bytes = sizeof body};
  std::array<std::byte, 4096 - sizeof(protocol::Header)> body{};
};
constexpr LongPing kProbe;

}  // namespace

transport::LinkShape link_shape(const Geometry& geometry, Bytes resident_rows) {
  const std::size_t hello_bytes =
      sizeof(protocol::Header) + sizeof(protocol::Hello) + std::span(geometry.taps).size_bytes();
  return {protocol::kServiceName,
          {protocol::request_limit_bytes(geometry), protocol::reply_limit_bytes(geometry)},
          std::max(protocol::max_step_prefix_bytes(geometry.max_slots), hello_bytes),
          resident_rows,
          geometry.max_slots,
          bytes_of(kProbe)};
}

transport::LinkShape small_link_shape() {
  constexpr std::uint32_t kRequestBytes = 4 << 10, kReplyBytes = 64 << 10;
  return {protocol::kServiceName, {kRequestBytes, kReplyBytes}, kRequestBytes, {}, 0, bytes_of(kProbe)};
}

std::optional<protocol::Header> reply_header(Bytes reply, const protocol::Header& request) {
  const auto header = protocol::parse_header(reply, reply.size());
  const bool answers =
      header && header->op == request.op && header->seq == request.seq && header->session == request.session;
  return answers ? header : std::nullopt;
}

std::optional<protocol::Offer> ask_offer(transport::Link& link, const transport::Deadline& deadline) {
  const protocol::Header request{.op = protocol::Op::spec};
  const Bytes reply = link.call({static_cast<std::uint16_t>(request.op), request.seq, bytes_of(request), {}}, deadline);
  const auto header = reply_header(reply, request);
  if (!header) throw std::runtime_error("the reply to SPEC is not dspark-v1");
  if (header->status != FrameStatus::ok) return {};
  const std::string_view text(reinterpret_cast<const char*>(reply.data()) + sizeof request, header->body_bytes);
  try {
    return protocol::offer_from_json(nlohmann::json::parse(text));
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("the worker's spec cannot be used: {}", error.what()));
  }
}

}  // namespace dspark::client
