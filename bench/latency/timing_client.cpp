// timing_client CPU HIDDEN TAPS REQUESTS ROWS TURNS ROUNDS_PER_TURN GAP_US {CLIENT ENDPOINT SERVER_PID}...
// Times rounds against several servers in short turns, and prints a line of times in ns for each. 0 requests make a
// PING. The rows are written before the clock starts, as an engine has them, and the caller stays busy in the gaps.
// CLIENT is bare, or else the library: draft, submit, or projected (draft, with projected rows).
#include <fcntl.h>
#include <sched.h>

#include <csignal>
#include <iostream>
#include <list>
#include <numeric>
#include <variant>

#include "base/memory.hpp"
#include "base/text.hpp"
#include "client/connector.hpp"
#include "protocol/hello.hpp"
#include "protocol/step.hpp"
#include "tools/bare_connection.hpp"
#include "transport/client/handshake.hpp"

namespace dspark {
namespace {

using namespace std::chrono_literals;

struct Shape {
  std::uint32_t requests;
  std::uint32_t rows;
  Spec spec;
};

void stay_busy_until(Time end) {
  while (Clock::now() < end) {
  }
}

/// One blocking send, and a spin on the reply.
class BareClient {
 public:
  BareClient(const std::string& url, const Shape& shape) : spec_(shape.spec), shape_(shape) {
    const auto endpoint = transport::Endpoint::parse(url);
    const transport::Deadline deadline{Clock::now() + 10s};
    socket_ = transport::connect_socket(endpoint, endpoint.worker.resolve().front(), deadline);
    if (endpoint.scheme == Scheme::o1tcp) {
      const MessageLimits limits = client::link_shape(spec_.geometry, {}).limits;
      shake_hands(socket_, make_hello(transport::ofl::Backend::tcp, protocol::kServiceName, limits, {}), deadline);
      framing_bytes_ = sizeof(transport::ofl::Header);
    }
    ::fcntl(socket_.fd(), F_SETFL, 0);
    const auto hello = protocol::make_hello(spec_, Mode::greedy, "timing_client");
    copy_bytes(hello, body());
    call(protocol::Op::hello, hello.size());
  }

  Duration run_round() {
    if (shape_.requests == 0) return call(protocol::Op::ping, 0);
    step_.head = {.entry_count = static_cast<std::uint16_t>(shape_.requests),
                  .row_count = shape_.requests * shape_.rows,
                  .row_bytes = static_cast<std::uint32_t>(spec_.geometry.row_bytes())};
    for (std::uint32_t slot = 0; slot < shape_.requests; ++slot) {
      step_.entries[slot] = {.slot = static_cast<std::uint8_t>(slot),
                             .flags = protocol::kNeedDraft,
                             .first_pos = position_,
                             .row_count = shape_.rows,
                             .anchor_pos = position_ + shape_.rows};
    }
    position_ += shape_.rows;
    const std::size_t prefix_bytes = protocol::write_step_prefix(step_, body());
    const std::size_t rows_bytes = std::size_t{step_.head.row_count} * step_.head.row_bytes;
    std::memset(&body()[prefix_bytes], static_cast<int>(seq_), rows_bytes);
    return call(protocol::Op::step, prefix_bytes + rows_bytes);
  }

 private:
  static constexpr std::size_t kBodyOffset = 128;

  MutableBytes body() { return outbox_.bytes().subspan(kBodyOffset); }

  Duration call(protocol::Op op, std::size_t body_bytes) {
    const bool ofl = framing_bytes_ == sizeof(transport::ofl::Header);
    const protocol::Header header{
        .op = op, .seq = ++seq_, .session = session_, .body_bytes = static_cast<std::uint32_t>(body_bytes)};
    const transport::ofl::Header framing{.op = static_cast<std::uint16_t>(op),
                                         .payload_bytes = static_cast<std::uint32_t>(sizeof header + body_bytes),
                                         .reply_capacity = static_cast<std::uint32_t>(inbox_.size())};
    const MutableBytes frame =
        outbox_.bytes().subspan(kBodyOffset - sizeof header - framing_bytes_, framing_bytes_ + framing.payload_bytes);
    ofl ? store(frame, 0, framing) : store(frame, 0, framing.payload_bytes);
    store(frame, framing_bytes_, header);
    const std::size_t length_offset = ofl ? offsetof(transport::ofl::Header, payload_bytes) : 0;

    const Time began = Clock::now();
    ::send(socket_.fd(), frame.data(), frame.size(), MSG_NOSIGNAL);
    for (std::size_t held = 0; held < framing_bytes_ + load<std::uint32_t>(inbox_, length_offset);) {
      held += socket_.receive_some(MutableBytes(inbox_).subspan(held)).value();
    }
    const Duration taken = Clock::now() - began;
    if (load<protocol::Header>(inbox_, framing_bytes_).status != FrameStatus::ok) throw std::runtime_error("refused");
    return taken;
  }

  Spec spec_;
  Shape shape_;
  transport::Socket socket_;
  std::size_t framing_bytes_ = sizeof(std::uint32_t);
  Mapping outbox_ = Mapping::anonymous(protocol::request_limit_bytes(spec_.geometry));
  std::vector<std::byte> inbox_ = std::vector<std::byte>(4096);
  protocol::StepRequest step_;
  std::uint32_t session_ = static_cast<std::uint32_t>(::getpid());
  std::uint64_t seq_ = 0;
  std::int64_t position_ = 0;
};

/// Times `draft`, or else `submit` alone.
class LibraryClient {
 public:
  LibraryClient(const std::string& url, const Shape& shape, std::string_view kind)
      : client_({.endpoint = url, .spec = shape.spec, .deadline = 10s}), rows_(shape.rows), submits_(kind == "submit") {
    if (kind == "projected") client_.prefer_projected_rows();
    if (!client_.wait_ready(10s).connected) throw std::runtime_error(client_.status().detail);
    if (kind == "projected" && !client_.projection()) throw std::runtime_error("the worker offers no projection");
    for (std::uint32_t slot = 0; slot < shape.requests; ++slot) {
      client_.admit(slot);
      asks_.push_back({.slot = slot, .anchor_token = 0});
    }
  }

  Duration run_round() {
    for (const Ask& ask : asks_) {
      const MutableBytes rows = client_.append(ask.slot, position_, rows_);
      std::memset(rows.data(), static_cast<int>(position_), rows.size());
    }
    position_ += rows_;
    const Time began = Clock::now();
    const Round* round = submits_ ? (client_.submit(asks_), nullptr) : &client_.draft(asks_);
    const Duration taken = Clock::now() - began;
    if (submits_) {
      // `poll` sends nothing, so a round that is complete has travelled while the caller was busy.
      stay_busy_until(began + 40ms);
      round = client_.poll();
    }
    if (round == nullptr || round->drafts.back().outcome != Outcome::drafted) throw std::runtime_error("no drafts");
    return taken;
  }

 private:
  Client client_;
  std::uint32_t rows_;
  bool submits_;
  std::vector<Ask> asks_;
  std::int64_t position_ = 0;
};

/// The library has no PING of its own, so this is that of `dsparkd probe`.
class PingClient {
 public:
  explicit PingClient(const std::string& url) : connection_({.endpoint = url}) { connection_.connect(); }
  Duration run_round() { return connection_.ping(); }

 private:
  tools::BareConnection connection_;
};

/// The servers spin on one core, so each is stopped unless it has the turn.
class Contender {
 public:
  Contender(std::string_view kind, const std::string& url, pid_t server, const Shape& shape)
      : client_(kind == "bare"        ? AnyClient(std::in_place_type<BareClient>, url, shape)
                : shape.requests == 0 ? AnyClient(std::in_place_type<PingClient>, url)
                                      : AnyClient(std::in_place_type<LibraryClient>, url, shape, kind)),
        server_(server) {
    ::kill(server_, SIGSTOP);
  }
  Contender(const Contender&) = delete;
  Contender& operator=(const Contender&) = delete;
  ~Contender() { ::kill(server_, SIGCONT); }

  void take_turn(Duration warm_up, std::uint32_t rounds, Duration gap) {
    const auto run_round = [this] { return std::visit([](auto& client) { return client.run_round(); }, client_); };
    ::kill(server_, SIGCONT);
    run_round();
    for (const Time warm = Clock::now() + warm_up; Clock::now() < warm;) run_round();
    for (Time due = Clock::now(); rounds > 0; --rounds) {
      stay_busy_until(due += gap);
      times_.push_back(run_round());
    }
    ::kill(server_, SIGSTOP);
  }

  void print() const {
    for (const Duration time : times_) std::cout << time.count() << ' ';
    std::cout << '\n';
  }

 private:
  using AnyClient = std::variant<BareClient, LibraryClient, PingClient>;

  AnyClient client_;
  pid_t server_;
  std::vector<Duration> times_;
};

void run(const std::vector<std::string>& words) {
  const auto number = [&](std::size_t index) { return parse_number<std::uint32_t>(words.at(index)).value(); };
  Shape shape{number(3), number(4), {{.hidden = number(1), .taps = std::vector<std::int32_t>(number(2))}}};
  std::iota(shape.spec.geometry.taps.begin(), shape.spec.geometry.taps.end(), Geometry{}.taps.front());
  std::list<Contender> contenders;
  for (std::size_t at = 8; at < words.size(); at += 3) {
    contenders.emplace_back(words[at], words.at(at + 1), number(at + 2), shape);
  }
  // Only now, so that the library's own thread stays free to use another core.
  cpu_set_t only{};
  CPU_SET(number(0), &only);
  if (::sched_setaffinity(0, sizeof only, &only) != 0) throw std::runtime_error("cannot pin: " + errno_text());

  // Long enough for TCP's buffers and windows to have grown.
  for (Contender& contender : contenders) contender.take_turn(30ms, 0, {});
  for (std::uint32_t turn = 0; turn < number(5); ++turn) {
    for (Contender& contender : contenders) contender.take_turn(1ms, number(6), std::chrono::microseconds{number(7)});
  }
  for (const Contender& contender : contenders) contender.print();
}

}  // namespace
}  // namespace dspark

int main(int argc, char** argv) try { dspark::run({argv + 1, argv + argc}); } catch (const std::exception& error) {
  std::cerr << "timing_client: " << error.what() << '\n';
  return 1;
}
