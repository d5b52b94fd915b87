#include "client/fetched_projection.hpp"

#include "client/messages.hpp"

namespace dspark::client {
namespace {

struct Piece {
  protocol::ProjectionHead head;
  Bytes bytes;
};

Piece fetch_piece(transport::Link& link, std::size_t offset, std::size_t wanted_bytes,
                  const transport::Deadline& deadline) {
  constexpr std::size_t kBytesAt = sizeof(protocol::Header) + sizeof(protocol::ProjectionHead);
  const std::size_t room = std::max<std::size_t>(link.limits().reply_bytes, kBytesAt) - kBytesAt;
  const struct {
    protocol::Header header;
    protocol::ProjectionRequest body;
  } request{{.op = protocol::Op::projection, .seq = offset, .body_bytes = sizeof(protocol::ProjectionRequest)},
            {offset, std::min(wanted_bytes, room)}};
  const Bytes reply =
      link.call({static_cast<std::uint16_t>(request.header.op), offset, bytes_of(request), {}}, deadline);
  const auto header = reply_header(reply, request.header);
  if (!header || header->status != FrameStatus::ok || reply.size() < kBytesAt + (wanted_bytes > 0 ? 1 : 0) ||
      reply.size() > kBytesAt + wanted_bytes) {
    throw std::runtime_error("the worker did not give its projection");
  }
  return {load<protocol::ProjectionHead>(reply, sizeof *header), reply.subspan(kBytesAt)};
}

}  // namespace

std::shared_ptr<const FetchedProjection> fetch_projection(transport::Link& link, const Geometry& geometry,
                                                          std::shared_ptr<const FetchedProjection> known,
                                                          Duration timeout, int cancel_fd) {
  const protocol::ProjectionHead head = fetch_piece(link, 0, 0, {Clock::now() + timeout, cancel_fd}).head;
  if (known && known->head == head) return known;
  const std::size_t total_bytes = protocol::packed_projection_bytes(geometry);
  if (total_bytes > protocol::kMaxProjectionBytes) throw std::runtime_error("the worker's projection is over 4 GiB");
  const auto fetched = std::make_shared<FetchedProjection>();
  std::vector<std::byte>& packed = fetched->packed;
  packed.reserve(total_bytes);
  while (packed.size() < total_bytes) {
    // A call that is answered at once never looks at the descriptor.
    if (is_readable(cancel_fd)) throw std::runtime_error("the client is closing");
    const Piece piece =
        fetch_piece(link, packed.size(), total_bytes - packed.size(), {Clock::now() + timeout, cancel_fd});
    packed.insert(packed.end(), piece.bytes.begin(), piece.bytes.end());
  }
  fetched->head = head;
  fetched->view = protocol::unpack_projection(packed, geometry);
  if (protocol::checksum_of(fetched->view) != head.checksum) {
    throw std::runtime_error("the worker's projection changed while it was fetched");
  }
  return fetched;
}

}  // namespace dspark::client
