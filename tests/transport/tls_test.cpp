#include "transport/wire/tls.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <fstream>
#include <numeric>

#include "base/unix_socket.hpp"

namespace dspark::transport {
namespace {

constexpr std::uint32_t kRecordsPerKey = 3;

class KeyUpdates : public testing::Test {
 protected:
  static Key make_key() {
    const std::string path = fmt::format("{}dsparkd-key-{}", testing::TempDir(), ::getpid());
    std::ofstream(path) << std::string(64, '7');
    const std::unique_ptr<const char, int (*)(const char*)> removed(path.c_str(), ::unlink);
    return Key(path, kRecordsPerKey);
  }

  void SetUp() override {
    std::array<std::byte, 1> nothing{};
    for (int turn = 0; turn < 3; ++turn) {
      client->shake_hands();
      worker->receive_some(nothing);
    }
    ASSERT_TRUE(client->is_established() && worker->is_established());
  }

  /// How many TLS records wait at this socket.
  static int waiting_records(const Fd& socket) {
    std::array<std::uint8_t, 4096> wire{};
    const ssize_t bytes = ::recv(socket.get(), wire.data(), wire.size(), MSG_PEEK | MSG_DONTWAIT);
    int count = 0;
    for (ssize_t at = 0; at < bytes; at += 5 + 256 * wire[at + 3] + wire[at + 4]) ++count;
    return count;
  }

  Key key = make_key();
  std::pair<Fd, Fd> sockets = make_socket_pair();
  std::unique_ptr<Tls> client = key.connect(sockets.first.get(), 0);
  std::unique_ptr<Tls> worker = key.accept(sockets.second.get());
};

TEST_F(KeyUpdates, EachEndSendsOneInFrontOfTheRecordThatWouldBeTooMany) {
  for (std::uint32_t round = 0; round < 10; ++round) {
    for (const auto& [from, to, socket] :
         {std::tie(client, worker, sockets.second), std::tie(worker, client, sockets.first)}) {
      ASSERT_EQ(from->send_some(bytes_of(round)), sizeof round);
      EXPECT_EQ(waiting_records(socket), round > 0 && round % kRecordsPerKey == 0 ? 2 : 1) << round;
      std::array<std::byte, sizeof round> received{};
      ASSERT_EQ(to->receive_some(received), sizeof round);
      EXPECT_EQ(load<std::uint32_t>(received), round);
      EXPECT_EQ(waiting_records(socket), 0);
    }
  }
}

TEST_F(KeyUpdates, AMessageThatFillsTheSocketArrivesWhole) {
  constexpr int kSmallBufferBytes = 4096;
  ::setsockopt(sockets.first.get(), SOL_SOCKET, SO_SNDBUF, &kSmallBufferBytes, sizeof kSmallBufferBytes);
  std::vector<std::uint32_t> message(1 << 18);
  std::vector<std::uint32_t> received(message.size());
  std::iota(message.begin(), message.end(), 0);
  Bytes unsent = std::as_bytes(std::span(message));
  MutableBytes missing = std::as_writable_bytes(std::span(received));
  for (int turn = 0; turn < 10'000 && !missing.empty(); ++turn) {
    unsent = unsent.subspan(client->send_some(unsent).value_or(0));
    missing = missing.subspan(worker->receive_some(missing).value_or(0));
  }
  EXPECT_EQ(received, message);
}

}  // namespace
}  // namespace dspark::transport
