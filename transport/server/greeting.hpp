#pragma once

#include "base/counter.hpp"
#include "transport/wire/ofl.hpp"

namespace dspark::transport {

/// The little that admission must know about the messages that the transport carries.
struct Service {
  std::string_view name;
  /// How much of a stub frame `admits` must see.
  std::size_t header_bytes = 0;
  bool (*admits)(Bytes header, std::size_t message_bytes) = nullptr;
  /// The answer to a stub frame that `admits` refuses.
  Bytes rejection;
  Counter* rejection_count = nullptr;
};

/// Reads the first bytes of a TCP connection until they earn it a seat. Does no I/O and needs no arena buffer.
class Greeting {
 public:
  enum class Verdict {
    undecided,
    stub,
    ofl,
    /// A whole stub frame had a bad header. The peer gets the rejection, and may try again.
    bad_frame,
    garbage,
  };

  Greeting(const Service& service, std::uint32_t request_limit_bytes)
      : service_(&service), request_limit_bytes_(request_limit_bytes) {}

  /// The most that `feed` takes next. Never 0 while undecided.
  [[nodiscard]] std::size_t wanted_bytes() const { return skip_bytes_ > 0 ? skip_bytes_ : needed_ - held_; }
  Verdict feed(Bytes bytes);

  /// The start of the first stub frame, or the whole ofl hello.
  [[nodiscard]] Bytes held() const { return Bytes(buffer_).first(held_); }

 private:
  Verdict judge_ofl();
  Verdict judge_stub();
  Verdict start_over_once_skipped();

  const Service* service_;
  std::uint32_t request_limit_bytes_;
  std::array<std::byte, sizeof(ofl::Handshake)> buffer_{};
  std::size_t held_ = 0;
  std::size_t needed_ = sizeof(std::uint32_t);
  std::size_t skip_bytes_ = 0;
};

}  // namespace dspark::transport
