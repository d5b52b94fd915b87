// A server on the public API whose drafter misbehaves as each step's anchor token says. It prints its ports, then
// whatever the watchdog reports, and serves until its input ends. A line of input ends a hang.
#include <atomic>
#include <iostream>

#include "dspark/server.hpp"
#include "support/restarting_drafter.hpp"

namespace {

enum Mood { kWell, kHang, kThrow, kSicken, kFailEntry, kRefuseSessions, kSickenAtSession, kRestartAndRefuseOnce };

constexpr std::uint32_t kRefusedModelLen = 13;

class MoodyDrafter final : public dspark::test::RestartingDrafter {
 public:
  explicit MoodyDrafter(bool can_restart) : can_restart_(can_restart) {}

  dspark::Restartable* restartable() override { return can_restart_ ? RestartingDrafter::restartable() : nullptr; }
  [[nodiscard]] dspark::Spec spec() const override { return {}; }

  void begin_session(std::uint32_t max_model_len, dspark::Mode /*mode*/) override {
    if (max_model_len == kRefusedModelLen) throw std::runtime_error("not that length");
    if (mood_ < kRefuseSessions) return;
    if (mood_ != kRefuseSessions) mood_ = mood_ == kSickenAtSession ? kSicken : kWell;
    throw std::runtime_error("as asked");
  }
  std::uint64_t incarnation() override { return incarnation_; }

  void step(const dspark::Batch& batch) override {
    mood_ = batch.entries[0].anchor_token;
    if (mood_ == kRestartAndRefuseOnce) ++incarnation_;
    if (mood_ == kHang) released_.wait(false);
    if (mood_ == kThrow) throw std::runtime_error("as asked");
    batch.results.failed[0] = mood_ == kSicken || mood_ == kFailEntry ? 1 : 0;
  }
  bool healthy() override { return mood_ != kSicken; }
  std::string stats() override { return R"({"mood": )" + std::to_string(mood_) + "}"; }

  void release() {
    released_ = true;
    released_.notify_all();
  }

 private:
  bool can_restart_;
  int mood_ = kWell;
  std::uint64_t incarnation_ = 1;
  std::atomic<bool> released_{false};
};

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc < 3) {
    std::cerr << "usage: moody_worker STEP_TIMEOUT_MS STATUS_FILE [restartable]\n";
    return 2;
  }
  MoodyDrafter drafter(argc > 3);
  const dspark::Server server({.network = {.listen = {"127.0.0.1:0"}, .max_connections = 2, .spin = {}},
                               .status_file = argv[2],
                               .metrics = "127.0.0.1:0",
                               .on_drafter_dead = [](const std::string& reason) { std::cout << reason << std::endl; },
                               .step_timeout = std::chrono::milliseconds(std::stoi(argv[1]))},
                              drafter);
  std::cout << server.port() << ' ' << server.metrics_port() << std::endl;
  std::cin.tie(nullptr);
  while (std::cin.get() == '\n') drafter.release();
  drafter.release();
}
