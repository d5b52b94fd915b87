// A worker's end of one connection. The control thread makes, starts and destroys it; the data thread uses it between.
#pragma once

#include <poll.h>

#include <atomic>
#include <string>

#include "base/bytes.hpp"
#include "base/clock.hpp"
#include "dspark/transport.hpp"

namespace dspark::transport {

/// One of the worker's `max_connections` places for a connection, with its buffers.
struct Seat {
  /// Where a message usually starts in either buffer. It leaves room for any framing in front, and makes a 32-byte
  /// header end on a cache line.
  static constexpr std::size_t kMessageOffset = 96;
  /// What a buffer has beyond its message limit, with the longest table of reply ranges counted.
  static constexpr std::size_t kSpareBytes = 512;

  std::size_t index = 0;
  MutableBytes request;
  MutableBytes reply;
};

struct Incoming {
  Bytes message;
  /// An ofl echo, which the transport answers without the worker.
  bool is_echo = false;
};

/// Ordered so that `std::max` of two gives the one that matters more.
enum class Activity { none, progress, request, ended };

class Connection {
 public:
  Connection(Scheme scheme, std::string peer) : scheme_(scheme), peer_(std::move(peer)) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  virtual ~Connection() = default;

  /// Takes the seat and finishes the handshake. Throws if that fails.
  void start(const Seat& seat) {
    seat_ = seat;
    on_start();
  }
  /// What shows that the peer has gone, if `poll` cannot tell.
  [[nodiscard]] virtual pollfd hangup_event() const { return {-1, 0, 0}; }
  /// Any thread may call it; the data thread then ends the connection.
  void hang_up() { hung_up_.store(true, std::memory_order_relaxed); }
  [[nodiscard]] bool hung_up() const { return hung_up_.load(std::memory_order_relaxed); }

  /// Does what can be done without waiting. Gives no request until the last reply has left.
  virtual Activity poll(Incoming& incoming) = 0;
  /// Sends the reply that has been written at the seat's message offset.
  virtual void send(std::size_t reply_bytes, Duration spent) = 0;
  /// Whether a request is half received or a reply half sent.
  [[nodiscard]] virtual bool mid_frame() const = 0;
  /// Called when it has been idle for a while, for a medium on which nothing else would notice a dead peer.
  virtual void probe_peer() {}
  /// What to sleep on. Events from before this call may not show there, so poll once more first.
  virtual pollfd prepare_to_sleep() = 0;
  /// Polled after the connection has ended. True once no operation can touch its buffers any more.
  virtual bool wind_down() { return true; }

  [[nodiscard]] Scheme scheme() const { return scheme_; }
  [[nodiscard]] const std::string& peer() const { return peer_; }
  [[nodiscard]] const Seat& seat() const { return seat_; }
  [[nodiscard]] std::string_view end_reason() const { return end_reason_; }
  /// `reason` is a literal. The first one stays.
  Activity end(std::string_view reason) {
    if (end_reason_.empty()) end_reason_ = reason;
    return Activity::ended;
  }
  [[nodiscard]] bool ended() const { return !end_reason_.empty(); }

 private:
  virtual void on_start() = 0;

  Scheme scheme_;
  std::string peer_;
  Seat seat_;
  std::string_view end_reason_;
  std::atomic<bool> hung_up_{false};
};

}  // namespace dspark::transport
