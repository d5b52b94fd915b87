// All that lies beyond the client's driver, on a fake clock: its background thread, a bad network, and a worker that is
// the real dispatcher around the real hash drafter.
#pragma once

#include <map>

#include "client/simulated_background.hpp"
#include "support/direct_worker.hpp"

namespace dspark::test {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}

  std::uint64_t bits() { return random_(); }
  std::int64_t between(std::int64_t lowest, std::int64_t highest) {
    return lowest + static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(highest - lowest + 1));
  }
  bool one_in(std::int64_t cases) { return between(1, cases) == 1; }

 private:
  std::mt19937_64 random_;
};

/// How often each thing has happened.
using Census = std::map<std::string_view, std::uint64_t>;

/// Troubles that last, unlike the world's mishaps.
struct Conditions {
  /// The drafter's time. The worker serves one step at a time.
  Duration per_step{};
  Duration per_drafting_step{};
  Duration per_row{};
  Duration link_per_row{};
  /// The peer accepts each HELLO, and then drops the connection.
  bool flaps = false;
  /// Every entry that asks for drafts fails.
  bool cannot_draft = false;
  /// As PLI Labs' worker.
  bool knows_no_deadlines = false;
};

class SimulatedWorld final : public SimulatedBackground {
 public:
  SimulatedWorld(const ClientOptions& options, std::uint64_t seed, Census& census);

  [[nodiscard]] Time now() const override { return now_; }
  void advance(Duration span);
  /// From here on nothing new goes wrong.
  void calm_down() { calm_ = true; }
  void set_conditions(const Conditions& conditions) { conditions_ = conditions; }
  /// Ends every connection.
  void cut_connections() { ++connections_life_; }
  /// As a machine does that loses power: the client learns of it only by sending.
  void reboot_silently();
  /// Whether the last reply was damaged where a greedy session has no means to tell.
  [[nodiscard]] bool flipped_a_bit() const { return flipped_a_bit_; }

  void reconnect(client::Session session, std::string_view why) override;
  void send(transport::Link& link, Time deadline) override;
  bool withdraw_send() override { return std::exchange(to_send_, nullptr) != nullptr; }
  [[nodiscard]] bool is_sending() const override { return to_send_ != nullptr; }

 private:
  using Message = std::vector<std::byte>;
  class Link;
  class UnreliableDrafter;
  struct Connection {
    std::uint64_t worker_life = 0;
    std::uint64_t connections_life = 0;
    Time cut_at = kNever;
    Time reply_at = kNever;
    Message reply;
  };
  struct Request {
    std::shared_ptr<Connection> connection;
    Message message;
  };

  bool mishap(std::string_view name, std::int64_t one_in);
  Duration transit_time(std::string_view name_if_late);
  std::vector<std::string> find_workers() override { return {"simulated"}; }
  transport::Dialed dial(const std::string& endpoint, MessageLimits limits, Duration timeout) override;
  void carry(Request request);
  void deliver(const Request& request);
  Message answer(Bytes message);
  void restart_worker();
  void store_backlog();
  [[nodiscard]] Time worker_time() const {
    return is_catching_up_ ? worker_busy_until_ : std::max(now_, worker_busy_until_);
  }
  void damage(Message& reply);

  Spec spec_;
  Mode mode_;
  Dice dice_;
  Census* census_;
  Time now_;
  bool calm_ = false;
  Conditions conditions_;

  transport::Link* to_send_ = nullptr;
  Time send_at_;

  std::multimap<Time, Request> in_transit_;
  Message earlier_reply_;
  bool flipped_a_bit_ = false;

  std::unique_ptr<Drafter> drafter_;
  std::unique_ptr<DirectWorker> worker_;
  std::uint64_t drafter_incarnation_ = 1;
  std::uint64_t worker_life_ = 0;
  std::uint64_t connections_life_ = 0;
  Time worker_busy_until_;
  bool is_catching_up_ = false;
  Time worker_back_at_;
  Time drafter_back_at_;
};

}  // namespace dspark::test
