#include "transport/admission.hpp"

#include "base/text.hpp"
#include "base/thread.hpp"
#include "transport/tcp/tcp_connection.hpp"

namespace dspark::transport {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxWaiting = 64;
constexpr Duration kAdmissionLimit = 5s;
/// Well under `kMaxWaiting`, so that a flood cannot push a newcomer out before it has been read a few times.
constexpr int kAcceptsPerTurn = 8;
constexpr int kReadsPerTurn = 16;
constexpr std::size_t kScratchBytes = 64 << 10;

std::vector<std::byte> copy_of(Bytes bytes) { return {bytes.begin(), bytes.end()}; }

}  // namespace

Admission::Admission(Setup setup)
    : setup_(std::move(setup)),
      seated_(setup_.seats.size()),
      scratch_(kScratchBytes),
      thread_(start_thread("dspark-control", [this](const std::stop_token& stop) { run(stop); })) {}

Admission::~Admission() {
  thread_.request_stop();
  setup_.handover->wake_control.signal();
}

void Admission::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    wait_for_events();
    read_greetings();
    if (setup_.rdma != nullptr) {
      for (auto& connection : setup_.rdma->handle_events()) apply(std::move(connection));
    }
    free_seats();
    turn_away_late_and_surplus();
    seat_applicants();
    setup_.handover->wake_data.signal();
  }
}

void Admission::wait_for_events() {
  const bool accepting = Clock::now() >= accept_again_at_;
  Time deadline = accepting ? kNever : accept_again_at_;
  if (!strangers_.empty()) deadline = std::min(deadline, strangers_.front().deadline);
  if (!applicants_.empty()) deadline = std::min(deadline, applicants_.front().deadline);
  if (setup_.rdma != nullptr) deadline = std::min(deadline, setup_.rdma->next_retry());

  std::vector<pollfd> fds;
  const auto watch = [&](int fd) { fds.push_back({fd, POLLIN, 0}); };
  for (const Stranger& stranger : strangers_) watch(stranger.socket.fd());
  // Empty seats get no entry, because poll refuses more entries than the descriptor limit.
  for (const Connection* each : seated_) {
    if (each != nullptr) watch(each->hung_up() ? -1 : each->hangup_fd());
  }
  for (const Socket& listener : setup_.listeners) watch(accepting ? listener.fd() : -1);
  watch(setup_.rdma != nullptr ? setup_.rdma->event_fd() : -1);
  watch(setup_.handover->wake_control.fd());
  poll_until(fds, deadline);
  setup_.handover->wake_control.clear();

  auto next_is_ready = [fd = fds.begin()]() mutable { return (fd++)->revents != 0; };
  for (Stranger& stranger : strangers_) stranger.readable = next_is_ready();
  for (Connection* each : seated_) {
    if (each != nullptr && next_is_ready()) each->hang_up();
  }
  for (const Socket& listener : setup_.listeners) {
    if (next_is_ready()) accept_from(listener);
  }
}

void Admission::accept_from(const Socket& listener) {
  for (int i = 0; i < kAcceptsPerTurn; ++i) {
    SocketAddress peer;
    socklen_t size = sizeof(sockaddr_storage);
    Fd fd(::accept4(listener.fd(), peer.get(), &size, SOCK_CLOEXEC));
    if (fd && setup_.allow.allows(peer.ip())) {
      strangers_.push_back({Socket(std::move(fd)), peer.text(), Clock::now() + kAdmissionLimit,
                            Greeting(setup_.service, setup_.limits.request_bytes)});
    } else if (fd) {
      log_refusal_("refused {}: no --allow network has it", peer.text());
    } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
      // Only the first try is sure to have had a peer waiting.
      if (i > 0) return;
      log_refusal_("cannot accept: {}; raise `ulimit -n` or LimitNOFILE", errno_text());
      if (strangers_.empty()) {
        accept_again_at_ = Clock::now() + 100ms;
      } else {
        strangers_.pop_front();
      }
      return;
    } else if (errno == EAGAIN) {
      return;
    }
  }
}

void Admission::read_greetings() {
  strangers_.remove_if([this](Stranger& stranger) { return stranger.readable && !read_greeting(stranger); });
}

bool Admission::read_greeting(Stranger& stranger) {
  Greeting& greeting = stranger.greeting;
  for (int i = 0; i < kReadsPerTurn; ++i) {
    const auto space = MutableBytes(scratch_).first(std::min(scratch_.size(), greeting.wanted_bytes()));
    const auto bytes = stranger.socket.receive_some(space);
    if (!bytes || *bytes == 0) return bytes.has_value();
    switch (greeting.feed(space.first(*bytes))) {
      case Greeting::Verdict::undecided:
        break;
      case Greeting::Verdict::bad_frame: {
        setup_.service.rejection_count->add();
        const Bytes rejection = setup_.service.rejection;
        store(scratch_, 0, static_cast<std::uint32_t>(rejection.size()));
        copy_bytes(rejection, MutableBytes(scratch_).subspan(sizeof(std::uint32_t)));
        if (!stranger.socket.send_whole(Bytes(scratch_).first(sizeof(std::uint32_t) + rejection.size()))) return false;
        break;
      }
      case Greeting::Verdict::garbage:
        log_refusal_("refused {}: it sent neither an ofl hello nor a frame of at most {} bytes", stranger.peer,
                     setup_.limits.request_bytes);
        return false;
      case Greeting::Verdict::stub:
        apply(make_tcp_connection(
            {std::move(stranger.socket), stranger.peer, Scheme::tcp, setup_.limits, copy_of(greeting.held()), {}},
            setup_.ring));
        return false;
      case Greeting::Verdict::ofl:
        answer_ofl_hello(stranger);
        return false;
    }
  }
  return true;
}

void Admission::answer_ofl_hello(Stranger& stranger) {
  const ofl::Hello hello = load<ofl::Handshake>(stranger.greeting.held()).hello;
  std::string refusal = ofl::find_refusal(hello, setup_.service.name, setup_.limits);
  if (refusal.empty() && hello.backend == ofl::Backend::tcp) {
    const auto grant = copy_of(bytes_of(ofl::make_grant(hello)));
    apply(make_tcp_connection({std::move(stranger.socket), stranger.peer, Scheme::o1tcp, hello.limits, {}, grant},
                              setup_.ring));
    return;
  }
  if (refusal.empty() && setup_.rdma == nullptr) refusal = "RDMA is off on this worker; use o1tcp://";
  try {
    if (refusal.empty()) return apply(setup_.rdma->accept_ofl(stranger.socket, stranger.peer, hello));
  } catch (const std::exception& error) {
    refusal = error.what();
  }
  log_refusal_("refused {}: {}", stranger.peer, refusal);
  std::ignore = stranger.socket.send_whole(bytes_of(ofl::make_refusal(hello, refusal)));
}

void Admission::apply(std::unique_ptr<Connection> connection) {
  applicants_.push_back({std::move(connection), Clock::now() + kAdmissionLimit});
}

void Admission::turn_away_late_and_surplus() {
  const Time now = Clock::now();
  const auto crowded = [this] { return strangers_.size() + applicants_.size() > kMaxWaiting; };
  // The longer queue gives way, or a flood of applicants would leave a newcomer no time to greet.
  const auto too_many_strangers = [&] { return crowded() && strangers_.size() > kMaxWaiting / 2; };
  while (!strangers_.empty() && (too_many_strangers() || strangers_.front().deadline <= now)) {
    log_refusal_("dropped {}: it sent no valid greeting {}", strangers_.front().peer,
                 too_many_strangers() ? "and newer connections wait" : "within 5 s");
    strangers_.pop_front();
  }
  while (!applicants_.empty() && (crowded() || applicants_.front().deadline <= now)) {
    log_refusal_("dropped {}: no seat came free in time", applicants_.front().connection->peer());
    applicants_.pop_front();
  }
}

void Admission::free_seats() {
  while (const auto retired = setup_.handover->retired.pop()) {
    const Connection& connection = **retired;
    log_traffic_("{}://{} ended: {}", to_string(connection.scheme()), connection.peer(), connection.end_reason());
    seated_[connection.seat().index] = nullptr;
  }
}

void Admission::seat_applicants() {
  for (const Seat& seat : setup_.seats) {
    while (seated_[seat.index] == nullptr && !applicants_.empty()) {
      std::unique_ptr<Connection> connection = std::move(applicants_.front().connection);
      applicants_.pop_front();
      try {
        connection->start(seat);
      } catch (const std::exception& error) {
        log_refusal_("lost {} during the handshake: {}", connection->peer(), error.what());
        continue;
      }
      log_traffic_("{}://{} connected", to_string(connection->scheme()), connection->peer());
      seated_[seat.index] = connection.get();
      // Cleared before the table looks full again, or the data thread would evict for a peer that has its seat.
      setup_.handover->room_wanted = false;
      std::ignore = setup_.handover->admitted.push(connection);
    }
  }
  setup_.handover->room_wanted = !applicants_.empty();
}

}  // namespace dspark::transport
