#pragma once

#include "cli/command.hpp"
#include "tools/remote.hpp"

namespace dspark::cli {

/// A subcommand that talks to a worker.
class ToolCommand : public Command {
 public:
  void declare(Flags& flags) final;
  void on_failure(std::string_view message) final;

 protected:
  virtual void declare_own(Flags& flags) = 0;

  [[nodiscard]] tools::Remote remote() const;
  [[nodiscard]] bool wants_json() const { return json_; }

 private:
  tools::Remote remote_;
  /// From the worker's config file. The first is used if no endpoint is given.
  std::vector<std::string> workers_addresses_ = NetworkOptions{}.listen;
  bool sampled_ = false;
  bool json_ = false;
};

}  // namespace dspark::cli
