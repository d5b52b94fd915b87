#pragma once

#include "transport/server/connection.hpp"
#include "transport/wire/ofl.hpp"

namespace dspark::transport {

/// Cuts a byte stream into requests where it lands in a seat, and frames the replies. Does no I/O.
class Framer {
 public:
  Framer() = default;
  /// A frame starts with an ofl header for o1tcp, and else with its length. `already_read` is what the stream began
  /// with.
  Framer(Scheme scheme, MessageLimits granted, const Seat& seat, Bytes already_read);

  /// Where to receive next. It may move what is held, so no receive or request may be outstanding.
  MutableBytes space();
  void received(std::size_t bytes) { end_ += bytes; }
  [[nodiscard]] bool holds_bytes() const { return end_ > begin_; }
  /// `request` for a whole frame, `ended` for one that breaks the rules, else `none`.
  Activity next(Incoming& incoming);

  void frame_reply(std::size_t reply_bytes, Duration spent);
  [[nodiscard]] Bytes unsent() const { return unsent_; }
  void sent(std::size_t bytes) { unsent_ = unsent_.subspan(bytes); }

 private:
  bool ofl_ = false;
  std::size_t header_bytes_ = 0;
  MessageLimits granted_;
  /// Both start where a frame's header goes.
  MutableBytes inbox_;
  MutableBytes outbox_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  ofl::Header request_;
  Bytes unsent_;
};

}  // namespace dspark::transport
