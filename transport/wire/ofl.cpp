#include "transport/wire/ofl.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include "base/text.hpp"

namespace dspark::transport::ofl {

Handshake make_hello(Backend backend, std::string_view service, MessageLimits limits, const QueuePairAddress& ours) {
  Handshake handshake{{.kind = Kind::hello, .payload_bytes = sizeof(Hello)},
                      {.backend = backend, .limits = limits, .queue_pair = ours, .service = padded<64>(service)}};
  ::gethostname(handshake.hello.text.data(), handshake.hello.text.size() - 1);
  return handshake;
}

Handshake make_grant(const Hello& asked, const QueuePairAddress& ours) {
  return {{.kind = Kind::hello_ack, .payload_bytes = sizeof(Hello)},
          {.backend = asked.backend, .limits = asked.limits, .queue_pair = ours, .service = asked.service}};
}

Handshake make_refusal(const Hello& asked, std::string_view reason) {
  Handshake handshake = make_grant(asked);
  handshake.hello.status = kRefused;
  handshake.hello.text = padded<128>(reason.substr(0, 127));
  return handshake;
}

std::string find_refusal(const Hello& asked, std::string_view service, MessageLimits limits) {
  if (unpadded(asked.service) != service) {
    return fmt::format("this worker serves {}, not '{}'", service, printable(unpadded(asked.service)));
  }
  if (std::ranges::count(std::array{Backend::tcp, Backend::rdma, Backend::rdma_token, Backend::shm}, asked.backend) ==
      0) {
    return fmt::format("backend {} is unknown", static_cast<std::uint32_t>(asked.backend));
  }
  if (asked.limits.request_bytes > limits.request_bytes || asked.limits.reply_bytes > limits.reply_bytes) {
    return fmt::format("max_req={} and max_resp={} exceed this worker's {} and {}", asked.limits.request_bytes,
                       asked.limits.reply_bytes, limits.request_bytes, limits.reply_bytes);
  }
  return {};
}

bool parse_rdma_request(Bytes received, MessageLimits granted, RdmaRequest& request) {
  if (received.size() < sizeof(Header)) return false;
  const Header& header = request.header = load<Header>(received);
  const std::size_t payload_offset = sizeof(Header) + header.range_count * sizeof(ReplyRange);
  if (!is_valid_request(header, granted) || received.size() != payload_offset + header.payload_bytes) return false;
  std::uint64_t capacity = 0;
  for (std::size_t i = 0; i < header.range_count; ++i) {
    request.ranges[i] = load<ReplyRange>(received, sizeof(Header) + i * sizeof(ReplyRange));
    capacity += request.ranges[i].bytes;
  }
  request.payload = received.subspan(payload_offset);
  return capacity == header.reply_capacity;
}

}  // namespace dspark::transport::ofl
