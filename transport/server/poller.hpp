#pragma once

#include <vector>

#include "transport/server/acceptor.hpp"
#include "transport/server/handover.hpp"

namespace dspark::transport {

/// The data thread's side of the network: polls the admitted connections in turn, and sleeps when all have been quiet
/// for a while. It neither allocates nor frees; ended connections go back to the control thread.
class Poller {
 public:
  Poller(Handover& handover, const Acceptors& acceptors, Duration spin);

  std::optional<Request> receive();
  std::optional<Request> poll();
  void send(ConnectionId id, std::size_t reply_bytes);
  void close(ConnectionId id);
  void set_holds_session(ConnectionId id, bool holds);
  [[nodiscard]] bool is_open(ConnectionId id) const;
  /// The one call that any thread may make.
  void wake();
  void shut_down();

 private:
  struct Seated {
    ConnectionId id = 0;
    std::unique_ptr<Connection> connection;
    /// When a byte last moved, or the peer was probed.
    Time active_at;
    /// When its request came, while that is unanswered. Its buffers are in use, so it is neither polled nor retired.
    std::optional<Time> asked_at = std::nullopt;
    bool holds_session = false;
  };

  /// Null if it has been retired.
  Seated* find(ConnectionId id);
  /// Nothing for an echo, which it answers itself.
  std::optional<Request> take_request(const Incoming& incoming);
  void begin_pass();
  void make_room();
  bool take_newcomers();
  bool retire_ended();
  Activity poll_all(Incoming& incoming);
  Activity poll_one(Seated& each, Incoming& incoming);
  void prepare_to_sleep();
  void sleep();

  Handover* handover_;
  const Acceptors* acceptors_;
  Duration spin_;
  /// Oldest first.
  std::vector<Seated> seated_;
  std::vector<pollfd> sleep_fds_;
  /// The index in `seated_` of the connection that gave the last request.
  std::size_t current_ = 0;
  ConnectionId last_id_ = 0;
  Time now_;
  Time spin_until_;
  std::atomic<bool> woken_{false};
};

}  // namespace dspark::transport
