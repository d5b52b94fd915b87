// Drafts for one request, as an engine would. Give it the endpoint of a worker with the default geometry.
#include <algorithm>
#include <array>
#include <dspark/client.hpp>
#include <iostream>

// An engine copies its target model's hidden states here.
void write_rows(std::span<std::byte> rows) { std::ranges::fill(rows, std::byte{0x3c}); }

int main(int argc, char** argv) {
  using namespace std::chrono_literals;
  dspark::ClientOptions options;
  if (argc > 1) options.endpoint = argv[1];
  dspark::Client client(options);

  // An engine need not wait: until the client is connected, its rounds just give no drafts.
  const dspark::ClientStatus status = client.wait_ready(10s);
  std::cout << status.detail << '\n';
  if (!status.connected) return 1;

  constexpr std::uint32_t kSlot = 0;
  std::int64_t position = 20;
  client.admit(kSlot);
  write_rows(client.append(kSlot, 0, 20));  // The prompt.

  for (int round = 0; round < 3; ++round) {
    const std::array asks = {dspark::Ask{.slot = kSlot, .anchor_token = 42}};
    const dspark::Drafts& drafts = client.draft(asks).drafts[0];
    std::cout << "position " << position << ": " << to_string(drafts.outcome);
    for (const std::int32_t id : drafts.ids) std::cout << ' ' << id;
    std::cout << '\n';

    // The target verifies the drafts, if there are any. The anchor and each accepted draft give a row.
    const std::uint32_t rows = drafts.ids.empty() ? 1 : 3;
    write_rows(client.append(kSlot, position, rows));
    position += rows;
  }
  client.release(kSlot);
}
