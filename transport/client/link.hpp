// A client's end of one connection: strictly one call at a time.
#pragma once

#include <atomic>
#include <limits>
#include <stdexcept>
#include <string>

#include "base/bytes.hpp"
#include "base/fd.hpp"
#include "dspark/transport.hpp"

namespace dspark::transport {

struct Deadline {
  Time at = kNever;
  /// Ends the wait early by turning readable.
  int cancel_fd = -1;

  /// Sleeps until `wanted` or `also` is ready. False if the time ran out or the wait was cancelled.
  [[nodiscard]] bool wait_for(pollfd wanted, int also = -1) const;
};

/// What the owner of a link will send.
struct LinkShape {
  std::string_view service;
  MessageLimits limits;
  std::size_t max_prefix_bytes = 0;
  /// All pieces lie in here, and RDMA registers it once. If it is empty they may lie anywhere, and RDMA copies them.
  Bytes piece_memory;
  std::size_t max_pieces = 0;
  /// A request that changes nothing and fills an RDMA packet, of 4096 bytes.
  Bytes probe = {};
};

struct Call {
  /// ofl repeats these two in its own header.
  std::uint16_t op = 0;
  std::uint64_t seq = 0;
  /// The message is the prefix, which is copied, and then the pieces, which are sent from where they lie.
  Bytes prefix;
  std::span<const Bytes> pieces;

  [[nodiscard]] std::size_t message_bytes() const;
};

/// What a link runs over, for a report.
struct Path {
  /// 0 where there are no packets.
  std::uint32_t mtu_bytes = 0;
  /// Empty without RDMA.
  std::string device = {};
  std::uint32_t port = 0;
};

enum class Progress { pending, done, failed };

/// One thread may be sending while another receives or kills.
class Link {
 public:
  explicit Link(Scheme scheme, MessageLimits limits) : scheme_(scheme), limits_(limits) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// True if the call is now on its way by itself, false if it needs `send_some`.
  virtual bool begin(const Call& call) = 0;
  virtual Progress send_some(std::size_t /*max_bytes*/) { return Progress::done; }
  virtual bool wait_to_send(const Deadline& /*deadline*/) { return true; }

  virtual Progress receive_some() = 0;
  virtual bool wait_to_receive(const Deadline& deadline) = 0;
  /// Valid from a `done` until the next `begin`.
  [[nodiscard]] virtual Bytes reply() const = 0;

  /// Between calls: whether the worker has ended the connection.
  [[nodiscard]] virtual bool has_hung_up() const = 0;
  /// Once it returns, no more of the pieces is sent and nothing is written to memory.
  virtual void kill() = 0;

  [[nodiscard]] virtual Path path() const { return {}; }

  /// Each keeps at it until done, failed, or still pending at the deadline. They poll until `spin_until`, then sleep.
  Progress finish_sending(const Deadline& deadline, Time spin_until = {});
  Progress finish_receiving(const Deadline& deadline, Time spin_until = {});
  /// A whole call. Throws std::runtime_error if no reply comes.
  Bytes call(const Call& call, const Deadline& deadline, Time spin_until = {});

  [[nodiscard]] Scheme scheme() const { return scheme_; }
  [[nodiscard]] MessageLimits limits() const { return limits_; }
  [[nodiscard]] const char* failure() const { return failure_; }

 protected:
  Progress fail(const char* reason) {
    failure_ = reason;
    return Progress::failed;
  }
  [[nodiscard]] bool failed() const { return failure() != nullptr; }

 private:
  Scheme scheme_;
  MessageLimits limits_;
  std::atomic<const char*> failure_{nullptr};
};

}  // namespace dspark::transport
