#include "transport/server/admission.hpp"

#include "base/text.hpp"
#include "base/thread.hpp"

namespace dspark::transport {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxWaiting = 64;
constexpr Duration kAdmissionLimit = 5s;
/// Well under `kMaxWaiting`, so that a flood cannot push a newcomer out before it has been read a few times.
constexpr int kAcceptsPerTurn = 8;
constexpr int kReadsPerTurn = 16;
constexpr std::size_t kScratchBytes = 64 << 10;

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
    for (const auto& acceptor : *setup_.acceptors) {
      for (auto& connection : acceptor->handle_events()) queue_for_seat(std::move(connection));
    }
    free_seats();
    turn_away_late_and_surplus();
    give_out_seats();
    setup_.handover->wake_data.signal();
  }
}

void Admission::wait_for_events() {
  const bool accepting = Clock::now() >= accept_again_at_;
  Time deadline = accepting ? kNever : accept_again_at_;
  if (!ungreeted_.empty()) deadline = std::min(deadline, ungreeted_.front().deadline);
  if (!waiting_.empty()) deadline = std::min(deadline, waiting_.front().deadline);
  for (const auto& acceptor : *setup_.acceptors) deadline = std::min(deadline, acceptor->next_due());

  std::vector<pollfd> fds;
  const auto watch = [&](int fd) { fds.push_back({fd, POLLIN, 0}); };
  for (const UnadmittedPeer& peer : ungreeted_) watch(peer.socket.fd());
  // Empty seats get no entry, because poll refuses more entries than the descriptor limit.
  for (const Connection* each : seated_) {
    if (each != nullptr) fds.push_back(each->hung_up() ? pollfd{-1, 0, 0} : each->hangup_event());
  }
  for (const Socket& listener : setup_.listeners) watch(accepting ? listener.fd() : -1);
  for (const auto& acceptor : *setup_.acceptors) {
    if (acceptor->event_fd() >= 0) watch(acceptor->event_fd());
  }
  watch(setup_.handover->wake_control.fd());
  poll_until(fds, deadline);
  setup_.handover->wake_control.clear();

  auto next_is_ready = [fd = fds.begin()]() mutable { return (fd++)->revents != 0; };
  for (UnadmittedPeer& peer : ungreeted_) peer.readable = next_is_ready();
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
      ungreeted_.push_back({Socket(std::move(fd)), peer.text(), Clock::now() + kAdmissionLimit,
                            Greeting(setup_.service, setup_.limits.request_bytes)});
      if (setup_.key && !ungreeted_.back().socket.secure(setup_.key->accept(ungreeted_.back().socket.fd())))
        ungreeted_.pop_back();
    } else if (fd) {
      log_refusal_("refused {}: it is in no allowed network", peer.text());
    } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
      // accept fails like this even with no peer waiting. Only on the first try has poll shown that there is one.
      if (i > 0) return;
      log_refusal_("cannot accept: {}; raise `ulimit -n` or LimitNOFILE", errno_text());
      if (ungreeted_.empty()) {
        accept_again_at_ = Clock::now() + 100ms;
      } else {
        ungreeted_.pop_front();
      }
      return;
    } else if (errno == EAGAIN) {
      return;
    }
  }
}

void Admission::read_greetings() {
  ungreeted_.remove_if([this](UnadmittedPeer& peer) { return peer.readable && !read_greeting(peer); });
}

bool Admission::read_greeting(UnadmittedPeer& peer) {
  Greeting& greeting = peer.greeting;
  for (int i = 0; i < kReadsPerTurn; ++i) {
    const auto space = MutableBytes(scratch_).first(std::min(scratch_.size(), greeting.wanted_bytes()));
    const auto bytes = peer.socket.receive_some(space);
    if (!bytes && peer.socket.is_in_handshake())
      log_refusal_("refused {}: it did not prove that it has the key", peer.address);
    if (!bytes || *bytes == 0) return bytes.has_value();
    switch (greeting.feed(space.first(*bytes))) {
      case Greeting::Verdict::undecided:
        break;
      case Greeting::Verdict::bad_frame: {
        setup_.service.rejection_count->add();
        const Bytes rejection = setup_.service.rejection;
        store(scratch_, 0, static_cast<std::uint32_t>(rejection.size()));
        copy_bytes(rejection, MutableBytes(scratch_).subspan(sizeof(std::uint32_t)));
        if (!peer.socket.send_whole(Bytes(scratch_).first(sizeof(std::uint32_t) + rejection.size()))) return false;
        break;
      }
      case Greeting::Verdict::garbage:
        log_refusal_("refused {}: it sent neither an ofl hello nor a frame of at most {} bytes", peer.address,
                     setup_.limits.request_bytes);
        return false;
      case Greeting::Verdict::stub:
        hand_to_acceptors({&peer.socket, peer.address, std::nullopt, greeting.held()});
        return false;
      case Greeting::Verdict::ofl:
        hand_to_acceptors({&peer.socket, peer.address, load<ofl::Handshake>(greeting.held()).hello, {}});
        return false;
    }
  }
  return true;
}

void Admission::hand_to_acceptors(const GreetedPeer& peer) {
  const auto refuse = [&](std::string_view reason) {
    log_refusal_("refused {}: {}", peer.address, reason);
    if (peer.hello) std::ignore = peer.socket->send_whole(bytes_of(ofl::make_refusal(*peer.hello, reason)));
  };
  const std::string refusal = peer.hello ? ofl::find_refusal(*peer.hello, setup_.service.name, setup_.limits) : "";
  if (!refusal.empty()) return refuse(refusal);
  try {
    for (const auto& acceptor : *setup_.acceptors) {
      if (auto connection = acceptor->accept(peer)) return queue_for_seat(std::move(connection));
      if (peer.socket->fd() < 0) return;
    }
    refuse("this worker does not serve what it asks for");
  } catch (const std::exception& error) {
    refuse(error.what());
  }
}

void Admission::queue_for_seat(std::unique_ptr<Connection> connection) {
  waiting_.push_back({std::move(connection), Clock::now() + kAdmissionLimit});
}

void Admission::turn_away_late_and_surplus() {
  const Time now = Clock::now();
  const auto crowded = [this] { return ungreeted_.size() + waiting_.size() > kMaxWaiting; };
  // The longer queue gives way, or a flood of greeted peers would leave a newcomer no time to greet.
  const auto too_many_ungreeted = [&] { return crowded() && ungreeted_.size() > kMaxWaiting / 2; };
  while (!ungreeted_.empty() && (too_many_ungreeted() || ungreeted_.front().deadline <= now)) {
    log_refusal_("dropped {}: it sent no valid greeting {}", ungreeted_.front().address,
                 too_many_ungreeted() ? "and newer connections wait" : "within 5 s");
    ungreeted_.pop_front();
  }
  while (!waiting_.empty() && (crowded() || waiting_.front().deadline <= now)) {
    log_refusal_("dropped {}: no seat came free in time", waiting_.front().connection->peer());
    waiting_.pop_front();
  }
}

void Admission::free_seats() {
  while (const auto retired = setup_.handover->retired.pop()) {
    const Connection& connection = **retired;
    log_traffic_("{}://{} ended: {}", to_string(connection.scheme()), connection.peer(), connection.end_reason());
    seated_[connection.seat().index] = nullptr;
  }
}

void Admission::give_out_seats() {
  for (const Seat& seat : setup_.seats) {
    while (seated_[seat.index] == nullptr && !waiting_.empty()) {
      std::unique_ptr<Connection> connection = std::move(waiting_.front().connection);
      waiting_.pop_front();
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
  setup_.handover->room_wanted = !waiting_.empty();
}

}  // namespace dspark::transport
