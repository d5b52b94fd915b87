#include "cli/tool_command.hpp"

#include "cli/output.hpp"
#include "cli/spec_options.hpp"
#include "transport/wire/address.hpp"

namespace dspark::cli {

void ToolCommand::declare(Flags& flags) {
  flags.text("endpoint", "ENDPOINT", remote_.endpoint, "[tcp://|o1tcp://|o1rdma://|rdma://|shm://]HOST:PORT").required =
      true;
  flags.list(kListenFlags, "HOST:PORT", workers_addresses_, "");
  declare_own(flags);
  flags.text("--key-file", "PATH", remote_.key_file, "The worker's shared secret");
  flags.toggle("--take-over", remote_.take_over, "Take the session from a live engine, which then gets no drafts");
  flags.toggle("--sampled", sampled_, "Use a sampled session");
  flags.duration<std::chrono::milliseconds>("--timeout-ms", remote_.timeout, "How long to wait for the worker", 1);
  flags.toggle("--json", json_, "Print one JSON object");
  declare_spec(flags, remote_.given, std::nullopt);
}

void ToolCommand::on_failure(std::string_view message) {
  if (json_) print_json({{"error", message}});
}

tools::Remote ToolCommand::remote() const {
  tools::Remote remote = remote_;
  if (remote.endpoint.empty()) {
    transport::HostPort worker = transport::HostPort::parse(workers_addresses_.front());
    if (const auto address = worker.resolve().front(); address.is_wildcard())
      worker.host = address.family() == AF_INET ? "127.0.0.1" : "::1";
    remote.endpoint = worker.text();
  }
  remote.mode = sampled_ ? Mode::sampled : Mode::greedy;
  return remote;
}

}  // namespace dspark::cli
