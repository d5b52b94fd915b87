#pragma once

#include <sched.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/log.hpp"
#include "base/spsc_queue.hpp"
#include "client/background.hpp"
#include "client/connector.hpp"

namespace dspark::client {

/// The client's one background thread. It never sends and connects at once, since it connects only without a link.
class BackgroundThread final : public Background {
 public:
  /// What the last attempt gave.
  struct Report {
    std::optional<protocol::Offer> offer;
    /// No worker suits the client.
    bool disabled = false;
    std::string detail = "no answer yet";
  };

  /// It seeks nothing yet. Throws ConfigError for a bad endpoint or key file.
  explicit BackgroundThread(const ClientOptions& options);
  ~BackgroundThread() override;
  BackgroundThread(const BackgroundThread&) = delete;
  BackgroundThread& operator=(const BackgroundThread&) = delete;

  /// Each may be called once, as the connector's. Links may register `resident_rows`, which must outlive this.
  void seek_offer();
  void seek_session(const Spec& spec, Bytes resident_rows);
  /// Waits until what is sought is there, or no worker suits the client.
  Report await(Time deadline);

  void reconnect(Session session, std::string_view why) override;
  void close(Session session) override;
  Session take_session() override;
  void park(Session session) override;
  [[nodiscard]] bool is_disabled() const override { return disabled_; }
  void report(SlowRound round) override;

  void send(transport::Link& link, Time deadline) override;
  bool withdraw_send() override;
  [[nodiscard]] bool is_sending() const override {
    return send_state_ == SendState::queued || send_state_ == SendState::active;
  }
  [[nodiscard]] bool has_sent() const override { return send_state_ == SendState::idle; }

 private:
  enum class SendState { idle, queued, active, cut_short };
  /// Who may touch `parked_`. It is `idle` once a whole look has passed without the driver taking it.
  enum class Parking { empty, recent, idle, inspected };

  /// From the engine's thread, for the connector.
  struct Orders {
    bool seek_offer = false;
    std::optional<Spec> spec;
    Bytes resident_rows;
    std::optional<Session> lost;
    std::string_view lost_because;
  };

  void keep_off_this_cpu();
  void run(const std::stop_token& stop);
  void take_orders();
  void look_at_parked_session();
  void attempt();
  void log_slow_rounds();

  Event wake_;
  Event cancel_;
  RealNetwork network_;
  Connector connector_;
  bool is_first_attempt_ = true;

  std::atomic<SendState> send_state_{SendState::idle};
  transport::Link* send_link_ = nullptr;
  Time send_deadline_;
  cpu_set_t allowed_cpus_{};
  int avoided_cpu_ = -1;

  std::atomic<Parking> parking_{Parking::empty};
  Session parked_;

  // The lock is held only to move these, and a round takes it only when the connection changes.
  std::mutex mutex_;
  std::condition_variable changed_;
  Orders orders_;
  std::optional<protocol::Offer> offer_;
  std::string detail_ = Report{}.detail;
  std::atomic<bool> disabled_{false};
  std::atomic<bool> closing_{false};

  log::Limited log_{log::Level::info};
  std::string name_;
  SpscQueue<SlowRound> slow_rounds_{64};
  log::Limited slow_log_{log::Level::warn};
  std::jthread thread_;
};

}  // namespace dspark::client
