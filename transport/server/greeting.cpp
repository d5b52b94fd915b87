#include "transport/server/greeting.hpp"

namespace dspark::transport {

Greeting::Verdict Greeting::feed(Bytes bytes) {
  if (skip_bytes_ > 0) {
    skip_bytes_ -= bytes.size();
    return start_over_once_skipped();
  }
  copy_bytes(bytes, MutableBytes(buffer_).subspan(held_));
  held_ += bytes.size();
  if (held_ < needed_) return Verdict::undecided;
  return load<std::array<char, 4>>(held()) == ofl::kMagic ? judge_ofl() : judge_stub();
}

Greeting::Verdict Greeting::judge_ofl() {
  if (held_ == sizeof(ofl::Handshake)) return Verdict::ofl;
  if (held_ < sizeof(ofl::Header)) {
    needed_ = sizeof(ofl::Header);
    return Verdict::undecided;
  }
  const auto header = load<ofl::Header>(held());
  needed_ = sizeof(ofl::Handshake);
  return header.is(ofl::Kind::hello) && header.payload_bytes == sizeof(ofl::Hello) ? Verdict::undecided
                                                                                   : Verdict::garbage;
}

Greeting::Verdict Greeting::judge_stub() {
  const std::size_t message_bytes = load<std::uint32_t>(held());
  if (message_bytes > request_limit_bytes_) return Verdict::garbage;
  needed_ = sizeof(std::uint32_t) + std::min(message_bytes, service_->header_bytes);
  if (held_ < needed_) return Verdict::undecided;
  const Bytes header = held().subspan(sizeof(std::uint32_t));
  if (service_->admits(header, message_bytes)) return Verdict::stub;
  skip_bytes_ = message_bytes - header.size();
  return start_over_once_skipped();
}

Greeting::Verdict Greeting::start_over_once_skipped() {
  if (skip_bytes_ > 0) return Verdict::undecided;
  held_ = 0;
  needed_ = sizeof(std::uint32_t);
  return Verdict::bad_frame;
}

}  // namespace dspark::transport
