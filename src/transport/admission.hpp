#pragma once

#include <deque>
#include <list>
#include <thread>

#include "base/log.hpp"
#include "transport/greeting.hpp"
#include "transport/handover.hpp"
#include "transport/rdma/rdma_service.hpp"
#include "transport/tcp/socket.hpp"
#include "transport/tcp/uring.hpp"

namespace dspark::transport {

/// The control thread: accepts, reads greetings, gives out seats, and destroys what the data thread has finished with.
///
/// A peer is first a stranger, which has only a socket. A valid greeting makes it an applicant, which gets the next
/// free seat or has one cleared for it. So a port scan or a flood of dead connections costs no admitted peer anything.
class Admission {
 public:
  struct Setup {
    Service service;
    MessageLimits limits;
    AllowList allow;
    std::vector<Socket> listeners;
    std::vector<Seat> seats;
    Handover* handover = nullptr;
    Uring* ring = nullptr;
    /// Null if RDMA is off.
    RdmaService* rdma = nullptr;
  };

  explicit Admission(Setup setup);
  Admission(const Admission&) = delete;
  Admission& operator=(const Admission&) = delete;
  ~Admission();

 private:
  struct Stranger {
    Socket socket;
    std::string peer;
    Time deadline;
    Greeting greeting;
    bool readable = true;
  };
  struct Applicant {
    std::unique_ptr<Connection> connection;
    Time deadline;
  };

  void run(const std::stop_token& stop);
  void wait_for_events();
  void accept_from(const Socket& listener);
  void read_greetings();
  /// False once the stranger has become an applicant or must go.
  bool read_greeting(Stranger& stranger);
  void answer_ofl_hello(Stranger& stranger);
  void apply(std::unique_ptr<Connection> connection);
  void turn_away_late_and_surplus();
  void free_seats();
  void seat_applicants();

  Setup setup_;
  std::list<Stranger> strangers_;
  std::deque<Applicant> applicants_;
  /// By seat. The data thread owns these, but only this thread destroys them.
  std::vector<Connection*> seated_;
  Time accept_again_at_;
  std::vector<std::byte> scratch_;
  log::Limited log_traffic_{log::Level::info};
  log::Limited log_refusal_{log::Level::warn};
  std::jthread thread_;
};

}  // namespace dspark::transport
