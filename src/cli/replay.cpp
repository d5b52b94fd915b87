#include "tools/replay.hpp"

#include "base/log.hpp"
#include "cli/command.hpp"
#include "cli/output.hpp"

namespace dspark::cli {
namespace {

class Replay final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.text("recording", "RECORDING", recording_, "The folder of an engine's option `record`, or one file of it")
        .required = true;
    flags.add({"endpoints", "ENDPOINT", "The workers to compare, one after the other",
               [this](const std::string& value) { endpoints_.push_back(value); }, Flag::Kind::repeatable, true});
    flags.number("--requests", options_.requests, "How many are in each step", 1, kMaxExtendedSlots);
    flags.number("--drafts", options_.drafts, "The most in a round [all that a worker makes]", 1, UINT8_MAX);
    flags.text("--key-file", "PATH", remote_.key_file, "The workers' shared secret");
    flags.toggle("--take-over", remote_.take_over, "Take the session from a live engine, which then gets no drafts");
    flags.duration<std::chrono::milliseconds>("--timeout-ms", remote_.timeout, "How long to wait for a worker", 1);
    flags.toggle("--json", json_, "Print one JSON object");
  }

  int run() override {
    if (endpoints_.empty()) throw ConfigError("give a recording and at least one worker's HOST:PORT");
    const tools::Recording recording = tools::read_recording(recording_);
    std::vector<tools::Replayed> workers;
    for (const std::string& endpoint : endpoints_) {
      remote_.endpoint = endpoint;
      workers.push_back(tools::replay(recording, remote_, options_));
    }
    log::flush();
    json_ ? print_json(tools::replay_json(recording, workers)) : print(tools::replay_text(recording, workers));
    int status = kExitOk;
    for (const tools::Replayed& worker : workers) {
      if (worker.error.empty()) continue;
      print_error(fmt::format("{}: {}", worker.endpoint, worker.error));
      status = kExitBadConfig;
    }
    return status;
  }

  void on_failure(std::string_view message) override {
    if (json_) print_json({{"error", message}});
  }

 private:
  std::string recording_;
  std::vector<std::string> endpoints_;
  tools::Remote remote_;
  tools::ReplayOptions options_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_replay() { return std::make_unique<Replay>(); }

}  // namespace dspark::cli
