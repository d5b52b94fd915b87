// rdma_engine ENDPOINT SPIN_MS: a Client that a test drives with lines on standard input. Each gets a line in answer.
//
//   status        whether it is connected, and the detail
//   deadline MS
//   draft ROWS    appends rows to slot 0 and drafts; every byte of a row is its position, modulo 256
//   fork          forks a child that stays until this process ends
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>

#include "dspark/client.hpp"

namespace {

using namespace std::chrono_literals;

/// A row is 1 KiB, and a window takes several packets at any MTU.
dspark::ClientOptions options_for(const char* endpoint, const char* spin_ms) {
  dspark::ClientOptions options{.endpoint = endpoint, .deadline = 60s, .connect_timeout = 60s};
  options.spin = std::stoi(spin_ms) * 1ms;
  dspark::Geometry& geometry = options.spec.geometry;
  geometry.hidden = 512;
  geometry.taps = {1};
  geometry.window = 32;
  return options;
}

void print_status(const dspark::ClientStatus& status) {
  std::cout << status.connected << ' ' << status.detail.substr(0, status.detail.find('\n'));
}

void draft(dspark::Client& client, std::int64_t& position, std::uint32_t row_count) {
  const std::span<std::byte> rows = client.append(0, position, row_count);
  const std::size_t row_bytes = rows.size() / row_count;
  for (std::size_t row = 0; row < row_count; ++row) {
    std::ranges::fill(rows.subspan(row * row_bytes, row_bytes), static_cast<std::byte>(position++));
  }
  const dspark::Ask ask{.anchor_token = 7};
  const dspark::Drafts& drafts = client.draft({&ask, 1}).drafts[0];
  std::cout << to_string(drafts.outcome);
  for (const std::int32_t id : drafts.ids) std::cout << ' ' << id;
}

void fork_idle_child() {
  const pid_t child = ::fork();
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (;;) ::pause();
  }
  std::cout << child;
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the test sees the crash.
  if (argc != 3) return 2;
  dspark::Client client(options_for(argv[1], argv[2]));
  client.admit(0);
  std::int64_t position = 0;
  std::uint32_t number = 0;
  for (std::string command; std::cin >> command; std::cout << std::endl) {
    if (command == "status") {
      print_status(client.status());
    } else if (command == "deadline" && std::cin >> number) {
      client.set_deadlines(number * 1ms, number * 1ms);
    } else if (command == "draft" && std::cin >> number) {
      draft(client, position, number);
    } else if (command == "fork") {
      fork_idle_child();
    } else {
      return 2;
    }
  }
}
