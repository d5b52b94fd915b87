// rdma_rounds HOST PORT CLIENT_CPU SERVER_CPU
// Holds a connection of each scheme to a worker with the default geometry, and a bare loop beside it. Once it has
// said "ready", it reads lines of
//   CONTENDER REQUESTS ROWS GAP_MS SPAN_MS
// and answers each with the request's size and the time of each round in ns. 0 requests make a PING.
#include <fmt/format.h>
#include <sched.h>

#include <iostream>
#include <list>
#include <map>
#include <thread>

#include "bare_loop.hpp"
#include "base/text.hpp"
#include "client/connector.hpp"
#include "protocol/hello.hpp"
#include "protocol/step_reply.hpp"

namespace dspark::bench {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPatience = 60s;
constexpr std::size_t kMaxRounds = 5000;

struct Block {
  std::uint32_t requests = 0;
  std::uint32_t rows = 0;
  int gap_ms = 0;
  int span_ms = 0;
};

BareLoop::Style style_named(const std::string& name) {
  const std::map<std::string, BareLoop::Style> styles = {
      {"send", {}},
      {"send-not-inline", {.inlined = false}},
      {"send-signal-seldom", {.signal_every = 16}},
      {"writes", {.writes = true, .signal_every = 2}},
      {"writes-not-chained", {.writes = true, .chained = false, .signal_every = 2}},
      {"writes-signal-both", {.writes = true}}};
  return styles.at(name);
}

void pin_to(unsigned cpu) {
  cpu_set_t only{};
  CPU_SET(cpu, &only);
  if (::sched_setaffinity(0, sizeof only, &only) != 0) throw std::runtime_error("cannot pin: " + errno_text());
}

/// After one round to warm up, runs at least one more. The caller stays busy in between, as an engine does.
template <typename Round>
std::vector<Duration> time_rounds(const Block& block, Round round) {
  std::vector<Duration> times;
  times.reserve(kMaxRounds);
  round();
  const Time start = Clock::now();
  for (Time due = start; times.empty() || (times.size() < kMaxRounds && Clock::now() < start + block.span_ms * 1ms);) {
    for (due += block.gap_ms * 1ms; Clock::now() < due;) {
    }
    const Time began = Clock::now();
    round();
    times.push_back(Clock::now() - began);
  }
  return times;
}

class Contenders {
 public:
  Contenders(const std::string& host, const std::string& port, unsigned server_cpu)
      : server_cpu_(server_cpu),
        bare_(transport::choose_gid(transport::list_rdma_ports(), transport::HostPort{host}.resolve().front().ip(), {},
                                    {}),
              protocol::request_limit_bytes(spec_.geometry)) {
    for (const char* scheme : {"o1rdma", "rdma"}) {
      const std::string endpoint = fmt::format("{}://{}:{}", scheme, host, port);
      links_[scheme] =
          dialers_.emplace_back(endpoint, client::link_shape(spec_.geometry, rows_.bytes())).dial(kPatience).link;
    }
    const std::vector<std::byte> hello = protocol::make_hello(spec_, Mode::greedy, "rdma_rounds");
    copy_bytes(hello, MutableBytes(prefix_).subspan(sizeof(protocol::Header)));
    call(*links_.at("rdma"), protocol::Op::hello, hello.size(), {});
  }

  void run(const std::string& name, const Block& block) {
    const std::size_t body_bytes = write_step(block);
    const std::size_t entry_bytes = block.rows * spec_.geometry.row_bytes();
    const std::size_t request_bytes = sizeof(protocol::Header) + body_bytes + block.requests * entry_bytes;
    std::vector<Duration> times;
    if (const auto link = links_.find(name); link != links_.end()) {
      std::vector<Bytes> pieces(block.requests);
      for (std::size_t i = 0; i < pieces.size(); ++i) pieces[i] = rows_.bytes().subspan(i * entry_bytes, entry_bytes);
      const protocol::Op op = block.requests == 0 ? protocol::Op::ping : protocol::Op::step;
      times = time_rounds(block, [&] { call(*link->second, op, body_bytes, pieces); });
    } else {
      const std::size_t reply_bytes =
          sizeof(protocol::Header) +
          (block.requests == 0 ? 0 : protocol::step_reply_bytes(block.requests, spec_.geometry.num_spec, 0));
      const std::jthread server([&, style = style_named(name)](const std::stop_token& stop) {
        pin_to(server_cpu_);
        bare_.serve(stop, style, reply_bytes);
      });
      times = time_rounds(block, [&] { bare_.call(request_bytes); });
    }
    std::cout << request_bytes;
    for (const Duration time : times) std::cout << ' ' << time.count();
    std::cout << std::endl;
  }

 private:
  /// Every round replaces the same positions, so one body serves for all. Gives its length up to the rows.
  std::size_t write_step(const Block& block) {
    if (block.requests == 0) return 0;
    protocol::StepRequest step{.head = {.entry_count = static_cast<std::uint16_t>(block.requests),
                                        .row_count = block.requests * block.rows,
                                        .row_bytes = static_cast<std::uint32_t>(spec_.geometry.row_bytes())}};
    for (std::uint8_t slot = 0; slot < static_cast<std::uint8_t>(step.size()); ++slot) {
      step.entries.at(slot) = {
          .slot = slot, .flags = protocol::kNeedDraft, .row_count = block.rows, .anchor_pos = block.rows};
    }
    return protocol::write_step_prefix(step, MutableBytes(prefix_).subspan(sizeof(protocol::Header)));
  }

  void call(transport::Link& link, protocol::Op op, std::size_t body_bytes, std::span<const Bytes> pieces) {
    const transport::Call message{static_cast<std::uint16_t>(op), ++seq_,
                                  Bytes(prefix_).first(sizeof(protocol::Header) + body_bytes), pieces};
    const auto all_body_bytes = static_cast<std::uint32_t>(message.message_bytes() - sizeof(protocol::Header));
    store(prefix_, 0, protocol::Header{.op = op, .seq = seq_, .session = 1, .body_bytes = all_body_bytes});
    const Bytes reply = link.call(message, {Clock::now() + kPatience}, kNever);
    if (load<protocol::Header>(reply).status != FrameStatus::ok) throw std::runtime_error("the worker refused a call");
  }

  Spec spec_;
  unsigned server_cpu_;
  BareLoop bare_;
  Mapping rows_ = Mapping::anonymous(spec_.geometry.max_rows * spec_.geometry.row_bytes());
  std::list<transport::Dialer> dialers_;
  std::map<std::string, std::unique_ptr<transport::Link>> links_;
  std::array<std::byte, protocol::max_step_prefix_bytes(kMaxSlots)> prefix_{};
  std::uint64_t seq_ = 0;
};

}  // namespace
}  // namespace dspark::bench

int main(int argc, char** argv) try {
  using namespace dspark::bench;
  const std::vector<std::string> words(argv, argv + argc);
  Contenders contenders(words.at(1), words.at(2), dspark::parse_number<unsigned>(words.at(4)).value());
  pin_to(dspark::parse_number<unsigned>(words.at(3)).value());
  std::cout << "ready" << std::endl;
  std::string name;
  for (Block block; std::cin >> name >> block.requests >> block.rows >> block.gap_ms >> block.span_ms;) {
    contenders.run(name, block);
  }
} catch (const std::exception& error) {
  std::cerr << "rdma_rounds: " << error.what() << '\n';
  return 1;
}
