// The client's background thread without the thread: the real connector, on a fake clock.
#pragma once

#include "client/background.hpp"
#include "client/connector.hpp"

namespace dspark::test {

/// A simulator derives from it, is the network, and calls `connect_if_due` as its time passes.
class SimulatedBackground : public client::Background, protected client::Network {
 public:
  SimulatedBackground(const ClientOptions& options, std::uint64_t seed) : connector_(options, *this, seed) {
    connector_.seek_session(options.spec);
  }

  [[nodiscard]] virtual Time now() const = 0;

  void reconnect(client::Session session, std::string_view /*why*/) override {
    connector_.replace(std::move(session), now());
  }
  void close(client::Session /*session*/) override {}
  client::Session take_session() override { return now() >= parked_at_ ? std::move(parked_) : client::Session{}; }
  void park(client::Session session) override { parked_ = std::move(session); }
  [[nodiscard]] bool is_disabled() const override { return disabled_; }
  void report(client::SlowRound /*round*/) override {}

  // For links that send by themselves.
  void send(transport::Link& /*link*/, Time /*deadline*/) override {}
  bool withdraw_send() override { return false; }
  [[nodiscard]] bool is_sending() const override { return false; }
  [[nodiscard]] bool has_sent() const override { return !is_sending(); }

 protected:
  /// The connector's calls are answered at once, so `ready_at` stands for the time that a busy worker would take.
  void connect_if_due(Time ready_at = {}) {
    if (now() < connector_.next_attempt_at()) return;
    client::Connector::Attempt attempt = connector_.attempt(now());
    parked_ = std::move(attempt.session);
    parked_at_ = ready_at;
    disabled_ = attempt.fatal;
  }

 private:
  client::Connector connector_;
  client::Session parked_;
  Time parked_at_;
  bool disabled_ = false;
};

}  // namespace dspark::test
