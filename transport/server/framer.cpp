#include "transport/server/framer.hpp"

#include <utility>

namespace dspark::transport {

Framer::Framer(Scheme scheme, MessageLimits granted, const Seat& seat, Bytes already_read)
    : ofl_(scheme == Scheme::o1tcp),
      header_bytes_(ofl_ ? sizeof(ofl::Header) : sizeof(std::uint32_t)),
      granted_(granted),
      inbox_(seat.request.subspan(Seat::kMessageOffset - header_bytes_)),
      outbox_(seat.reply.subspan(Seat::kMessageOffset - header_bytes_)),
      end_(already_read.size()) {
  copy_bytes(already_read, inbox_);
}

MutableBytes Framer::space() {
  // Bytes are left over only if a client sends ahead of its replies, which the protocol's clients never do.
  if (begin_ > 0) copy_bytes(inbox_.subspan(begin_, end_ - begin_), inbox_);
  end_ -= std::exchange(begin_, 0);
  return inbox_.subspan(end_);
}

Activity Framer::next(Incoming& incoming) {
  const Bytes held = inbox_.subspan(begin_, end_ - begin_);
  if (held.size() < header_bytes_) return Activity::none;
  if (ofl_) request_ = load<ofl::Header>(held);
  const std::size_t message_bytes = ofl_ ? request_.payload_bytes : load<std::uint32_t>(held);
  if (ofl_ ? !ofl::is_valid_request(request_, granted_) : message_bytes > granted_.request_bytes) {
    return Activity::ended;
  }
  if (held.size() < header_bytes_ + message_bytes) return Activity::none;
  incoming = {held.subspan(header_bytes_, message_bytes), ofl_ && request_.op == ofl::kEchoOp};
  begin_ += header_bytes_ + message_bytes;
  return Activity::request;
}

void Framer::frame_reply(std::size_t reply_bytes, Duration spent) {
  if (ofl_) {
    const ofl::Header response = ofl::make_response(request_, granted_, reply_bytes, spent);
    store(outbox_, 0, response);
    reply_bytes = response.payload_bytes;
  } else {
    store(outbox_, 0, static_cast<std::uint32_t>(reply_bytes));
  }
  unsent_ = outbox_.first(header_bytes_ + reply_bytes);
}

}  // namespace dspark::transport
