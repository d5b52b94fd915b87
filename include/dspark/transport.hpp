// How messages reach a server. The built-in transport has TCP, RDMA and shared memory; implement this for others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "dspark/arena.hpp"
#include "dspark/export.hpp"

namespace dspark {

/// Nonzero, and never used twice.
using ConnectionId = std::uint64_t;

enum class Scheme : std::uint8_t { custom, tcp, o1tcp, o1rdma, rdma, shm };

DSPARK_EXPORT std::string_view to_string(Scheme scheme);

struct MessageLimits {
  std::uint32_t request_bytes = 0;
  std::uint32_t reply_bytes = 0;

  bool operator==(const MessageLimits&) const = default;
};

struct Request {
  ConnectionId connection = 0;
  Scheme scheme = Scheme::custom;
  /// Lies in the arena and stays unchanged until the request is answered or its connection closed.
  std::span<const std::byte> message;
  /// Room for `MessageLimits::reply_bytes`.
  std::span<std::byte> reply;
};

/// `arena_bytes` and `open` are called while the server starts, `wake` from any thread, and the rest by the data
/// thread. An exception on that thread ends the serving, and is reported as a permanent failure.
///
/// A connection has one request at a time. Those of several connections may be unanswered at once.
class DSPARK_EXPORT Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] virtual std::size_t arena_bytes(MessageLimits limits) const = 0;
  virtual void open(MessageLimits limits, const Arena& arena) = 0;

  /// Waits for a request. Gives nothing if `wake` was called since the last return, or a connection has ended.
  virtual std::optional<Request> receive() = 0;
  /// A request that is there already.
  virtual std::optional<Request> poll() = 0;
  /// Answers the connection's request with the first `bytes` of its `reply`.
  virtual void send(ConnectionId connection, std::size_t bytes) = 0;
  /// Does nothing if the connection has already ended.
  virtual void close(ConnectionId connection) = 0;
  [[nodiscard]] virtual bool is_open(ConnectionId connection) const = 0;
  /// While a connection holds a session, it must not be evicted to make room for another.
  virtual void set_holds_session(ConnectionId connection, bool holds) = 0;
  virtual void wake() = 0;
  /// The data thread's last call.
  virtual void shut_down() = 0;
};

}  // namespace dspark
