#pragma once

#include "cli/command.hpp"
#include "tools/target.hpp"

namespace dspark::cli {

/// A subcommand that talks to a worker.
class ToolCommand : public Command {
 public:
  void declare(Flags& flags) final;
  void on_failure(std::string_view message) final;

 protected:
  virtual void declare_own(Flags& flags) = 0;

  [[nodiscard]] tools::Target target() const;
  [[nodiscard]] bool wants_json() const { return json_; }

 private:
  tools::Target target_;
  /// From the worker's config file, for want of an endpoint.
  std::vector<std::string> workers_addresses_ = NetworkOptions{}.listen;
  bool sampled_ = false;
  bool json_ = false;
};

}  // namespace dspark::cli
