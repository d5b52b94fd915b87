#pragma once

#include <sched.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/log.hpp"
#include "client/background.hpp"

namespace dspark::client {

/// The client's one background thread. It never has both jobs at once, since it connects only when there is no link.
class BackgroundThread final : public Background {
 public:
  /// Starts connecting. Throws ConfigError for a bad endpoint.
  BackgroundThread(const ClientOptions& options, Bytes resident_rows);
  ~BackgroundThread() override;
  BackgroundThread(const BackgroundThread&) = delete;
  BackgroundThread& operator=(const BackgroundThread&) = delete;

  void reconnect(Session session, std::string_view why) override;
  void close(Session session) override;
  Session take_session() override;
  [[nodiscard]] bool is_disabled() const override { return disabled_; }

  void send(transport::Link& link, Time deadline) override;
  bool withdraw_send() override;
  [[nodiscard]] bool is_sending() const override { return send_state_ != SendState::idle; }

  /// Waits until a session is ready to be taken or no worker suits the client.
  void wait_for_session(Time deadline);
  [[nodiscard]] std::string detail();

 private:
  enum class SendState { idle, queued, active };

  void keep_off_this_cpu();
  void run(const std::stop_token& stop);
  void connect(Session lost, std::string_view why);

  Event wake_;
  Event cancel_;
  RealNetwork network_;
  Connector connector_;
  Time last_attempt_at_;

  std::atomic<SendState> send_state_{SendState::idle};
  transport::Link* send_link_ = nullptr;
  Time send_deadline_;
  cpu_set_t allowed_cpus_{};
  int avoided_cpu_ = -1;

  // The lock is held only to move these, and a round takes it only when the connection changes.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Session> lost_ = Session{};
  std::string_view lost_because_;
  Session ready_;
  std::string detail_ = "no answer yet";
  std::atomic<bool> is_ready_{false};
  std::atomic<bool> disabled_{false};
  std::atomic<bool> closing_{false};

  log::Limited log_{log::Level::info};
  std::jthread thread_;
};

}  // namespace dspark::client
