// The bytes of PLI Labs' ofl framing, and the rules that do not depend on its backend.
#pragma once

#include <optional>
#include <string>

#include "base/bytes.hpp"
#include "base/clock.hpp"
#include "dspark/transport.hpp"
#include "transport/wire/address.hpp"

namespace dspark::transport::ofl {

inline constexpr std::array<char, 4> kMagic = {'O', 'F', 'L', '1'};
inline constexpr std::uint16_t kEchoOp = 0;
inline constexpr std::size_t kMaxRanges = 16;
inline constexpr std::int32_t kReplyTooLarge = -6, kRefused = -11;

enum class Kind : std::uint16_t { hello = 1, hello_ack, request, response };
enum class Backend : std::uint32_t {
  tcp = 1,
  rdma,
  /// Our own, inside TLS: it asks for a token that admits one rdma:// connection.
  rdma_token = 0x100,
  /// Our own: it asks for memory to share.
  shm
};

struct Header {
  std::array<char, 4> magic = kMagic;
  std::uint16_t version = 1;
  Kind kind = Kind::request;
  std::uint16_t op = 0;
  std::uint16_t range_count = 0;
  std::int32_t status = 0;
  std::uint64_t request_id = 0;
  std::uint64_t generation = 0;
  std::uint32_t payload_bytes = 0;
  std::uint32_t reply_capacity = 0;
  std::uint64_t response_address = 0;
  std::uint32_t response_rkey = 0;
  std::uint32_t reserved = 0;
  std::uint64_t server_ns = 0;

  [[nodiscard]] bool is(Kind expected) const { return magic == kMagic && version == 1 && kind == expected; }
};
static_assert(sizeof(Header) == 64);

/// A stretch of the client's memory that the reply is written to.
struct ReplyRange {
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
  std::uint32_t bytes = 0;
};
static_assert(sizeof(ReplyRange) == 16);

/// One end of an RC connection.
struct QueuePairAddress {
  std::uint32_t number = 0;
  std::uint32_t first_psn = 0;
  Ip gid{};
  std::uint32_t mtu = 0;
};

struct Hello {
  Backend backend = Backend::tcp;
  MessageLimits limits;
  std::uint32_t in_flight = 1;
  QueuePairAddress queue_pair;
  std::int32_t status = 0;
  std::array<char, 64> service{};
  /// The client's host name, or the reason for a refusal.
  std::array<char, 128> text{};
};
static_assert(sizeof(Hello) == 240);

struct Handshake {
  Header header;
  Hello hello;
};

Handshake make_hello(Backend backend, std::string_view service, MessageLimits limits, const QueuePairAddress& ours);
Handshake make_grant(const Hello& asked, const QueuePairAddress& ours = {});
Handshake make_refusal(const Hello& asked, std::string_view reason);

/// Why a worker with this service and these limits refuses `asked`; empty if it does not.
std::string find_refusal(const Hello& asked, std::string_view service, MessageLimits limits);

inline bool is_valid_request(const Header& header, MessageLimits granted) {
  return header.is(Kind::request) && header.range_count <= kMaxRanges && header.payload_bytes <= granted.request_bytes;
}

/// An echo is cut to the capacity. Any other reply that exceeds it is replaced by an error.
inline Header make_response(const Header& request, MessageLimits granted, std::size_t reply_bytes, Duration spent) {
  const std::size_t capacity = std::min(request.reply_capacity, granted.reply_bytes);
  const bool too_large = request.op != kEchoOp && reply_bytes > capacity;
  return {.kind = Kind::response,
          .op = request.op,
          .status = too_large ? kReplyTooLarge : 0,
          .request_id = request.request_id,
          .generation = request.generation,
          .payload_bytes = too_large ? 0 : static_cast<std::uint32_t>(std::min(reply_bytes, capacity)),
          .server_ns = static_cast<std::uint64_t>(spent.count())};
}

inline bool answers(const Header& response, const Header& request) {
  return response.is(Kind::response) && response.status >= 0 && response.op == request.op &&
         response.request_id == request.request_id && response.generation == request.generation &&
         response.payload_bytes <= request.reply_capacity;
}

/// What one SEND of the RDMA backend holds.
struct RdmaRequest {
  Header header;
  std::array<ReplyRange, kMaxRanges> ranges;
  Bytes payload;
};

/// False if the SEND breaks a rule.
bool parse_rdma_request(Bytes received, MessageLimits granted, RdmaRequest& request);

}  // namespace dspark::transport::ofl
