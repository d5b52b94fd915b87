#pragma once

#include <vector>

#include "transport/handover.hpp"
#include "transport/tcp/uring.hpp"

namespace dspark::transport {

/// The data thread's side of the network: polls the admitted connections in turn, and sleeps when all have been quiet
/// for a while. It neither allocates nor frees; ended connections go back to the control thread.
class Switchboard {
 public:
  /// `ring` is null if TCP runs on plain sockets.
  Switchboard(Handover& handover, Uring* ring, Duration spin);

  std::optional<Request> receive();
  void send(std::size_t reply_bytes);
  void close(ConnectionId id);
  void protect(ConnectionId id) { protected_ = id; }
  [[nodiscard]] bool is_open(ConnectionId id) const;
  /// The one call that any thread may make.
  void wake();
  void shut_down();

 private:
  struct Line {
    ConnectionId id = 0;
    std::unique_ptr<Connection> connection;
    Time frame_deadline = kNever;
  };

  void make_room();
  bool take_newcomers();
  bool retire_ended();
  Activity poll_lines(Incoming& incoming);
  Activity poll(Line& line, Incoming& incoming);
  void prepare_to_sleep();
  void sleep();

  Handover* handover_;
  Uring* ring_;
  Duration spin_;
  /// Oldest first.
  std::vector<Line> lines_;
  std::vector<pollfd> sleep_fds_;
  /// The line that gave the last request.
  std::size_t current_ = 0;
  ConnectionId last_id_ = 0;
  ConnectionId protected_ = 0;
  Time now_;
  Time received_at_;
  Time spin_until_;
  std::atomic<bool> woken_{false};
};

}  // namespace dspark::transport
