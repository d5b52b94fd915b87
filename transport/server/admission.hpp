#pragma once

#include <deque>
#include <list>
#include <thread>

#include "base/log.hpp"
#include "transport/server/acceptor.hpp"
#include "transport/server/greeting.hpp"
#include "transport/server/handover.hpp"

namespace dspark::transport {

/// The control thread: accepts, reads greetings, gives out seats, and destroys what the data thread has finished with.
///
/// A new peer has only a socket. After a valid greeting it waits for a seat, and gets the next free one or has one
/// cleared for it. So a port scan or a flood of dead connections costs no admitted peer anything.
class Admission {
 public:
  struct Setup {
    Service service;
    MessageLimits limits;
    AllowList allow;
    /// With one, a peer can greet only inside TLS.
    std::shared_ptr<const Key> key;
    std::vector<Socket> listeners;
    std::vector<Seat> seats;
    Handover* handover = nullptr;
    const Acceptors* acceptors = nullptr;
  };

  explicit Admission(Setup setup);
  Admission(const Admission&) = delete;
  Admission& operator=(const Admission&) = delete;
  ~Admission();

 private:
  struct UnadmittedPeer {
    Socket socket;
    std::string address;
    Time deadline;
    Greeting greeting;
    bool readable = true;
  };
  struct WaitingConnection {
    std::unique_ptr<Connection> connection;
    Time deadline;
  };

  void run(const std::stop_token& stop);
  void wait_for_events();
  void accept_from(const Socket& listener);
  void read_greetings();
  /// False once the peer has finished its greeting or must go.
  bool read_greeting(UnadmittedPeer& peer);
  void hand_to_acceptors(const GreetedPeer& peer);
  void queue_for_seat(std::unique_ptr<Connection> connection);
  void turn_away_late_and_surplus();
  void free_seats();
  void give_out_seats();

  Setup setup_;
  std::list<UnadmittedPeer> ungreeted_;
  std::deque<WaitingConnection> waiting_;
  /// By seat. The data thread owns these, but only this thread destroys them.
  std::vector<Connection*> seated_;
  Time accept_again_at_;
  std::vector<std::byte> scratch_;
  log::Limited log_traffic_{log::Level::info};
  log::Limited log_refusal_{log::Level::warn};
  std::jthread thread_;
};

}  // namespace dspark::transport
