#include "server/service.hpp"

#include "protocol/wire.hpp"

namespace dspark::server {

transport::Service dspark_service(worker::Figures& figures) {
  static constexpr protocol::Header kMalformedReply{.status = FrameStatus::malformed};
  return {.name = protocol::kServiceName,
          .header_bytes = sizeof(protocol::Header),
          .admits = [](Bytes header, std::size_t bytes) { return protocol::parse_header(header, bytes).has_value(); },
          .rejection = bytes_of(kMalformedReply),
          .rejection_count = &figures.malformed_greetings};
}

}  // namespace dspark::server
