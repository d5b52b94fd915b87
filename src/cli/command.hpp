#pragma once

#include <memory>

#include "cli/flags.hpp"
#include "dspark/network.hpp"

namespace dspark::cli {

inline constexpr int kExitOk = 0, kExitBadConfig = 1, kExitBadUsage = 2;

// Of `serve`, and also read from its config file by other commands.
inline constexpr const char* kListenFlags = "--listen,--ofl,--tcp-stub";
inline std::map<std::string, RdmaUse> rdma_uses() {
  return {{"auto", RdmaUse::automatic}, {"require", RdmaUse::require}, {"off", RdmaUse::off}};
}

class Command {
 public:
  Command() = default;
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  virtual void declare(Flags& flags) = 0;
  /// Gives the exit status. An exception becomes one line on standard error, and `kExitBadConfig`.
  virtual int run() = 0;
  /// For a command that also reports such a failure on standard output.
  virtual void on_failure(std::string_view /*message*/) {}
};

std::unique_ptr<Command> make_serve();
std::unique_ptr<Command> make_probe();
std::unique_ptr<Command> make_bench();
std::unique_ptr<Command> make_hammer();
std::unique_ptr<Command> make_replay();
std::unique_ptr<Command> make_doctor();
std::unique_ptr<Command> make_inspect();

}  // namespace dspark::cli
