#pragma once

#include <optional>
#include <string>
#include <vector>

#include "drafter/child/output_relay.hpp"

namespace dspark::child {

/// Throws ConfigError if a `Process` would not find it.
void require_program(const std::string& program);

/// A spawned program with a control socket as descriptor 3, and with all its output sent to our standard error.
/// Its process group does not outlive this object, or this process.
class Process {
 public:
  /// Throws ConfigError if it cannot be started.
  explicit Process(const std::vector<std::string>& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  [[nodiscard]] int pid() const { return pid_; }
  /// Readable when it has written to the control socket, and when it has exited.
  [[nodiscard]] int control_fd() const { return control_.get(); }
  [[nodiscard]] int exit_fd() const { return exited_.get(); }

  /// These two throw std::runtime_error if it has gone. Neither waits.
  void send(std::string_view line, std::span<const int> descriptors = {});
  /// Takes a bounded amount, so that a flood cannot keep the caller from its other duties.
  void receive();
  /// Of what has been received. Throws std::runtime_error if the line is too long.
  std::optional<std::string> next_line();

  /// Lets it leave by itself for `grace`, or until `hurry_fd` is readable, and then kills its process group.
  void kill(Duration grace, int hurry_fd) const;
  /// After `kill`. Says how it has exited; nothing if it has not by the deadline.
  std::optional<std::string> reap(Time deadline);

 private:
  int pid_ = 0;
  Fd control_;
  Fd exited_;
  std::string unread_;
  PipeEnds lifeline_ = make_pipe();
  std::optional<OutputRelay> relay_;
};

}  // namespace dspark::child
