#include "ops/doctor.hpp"

#include <nlohmann/json.hpp>

#include "cli/command.hpp"
#include "cli/drafter_choice.hpp"
#include "cli/hub.hpp"
#include "cli/output.hpp"
#include "cli/spec_options.hpp"
#include "drafter/checkpoint/checkpoint.hpp"
#include "drafter/checkpoint/spec.hpp"
#include "server/options.hpp"
#include "transport/server/network_transport.hpp"
#include "worker/worker.hpp"

namespace dspark::cli {
namespace {

std::string_view name_of(ops::Finding::Verdict verdict) {
  return std::array{"ok", "warn", "fail"}.at(static_cast<std::size_t>(verdict));
}

/// The address may be given as for --listen, or without the port.
transport::Ip resolve(const std::string& address) {
  const bool has_port = address.starts_with('[') ? !address.ends_with(']') : std::ranges::count(address, ':') == 1;
  const std::string host = address.starts_with('[') ? address.substr(1, address.size() - 2) : address;
  return (has_port ? transport::HostPort::parse(address) : transport::HostPort{host}).resolve().front().ip();
}

class Doctor final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.text("address", "ADDRESS", address_, "Where the worker is to serve RDMA");
    declare_spec(flags, spec_);
    flags.number("--max-connections", worker_.network.max_connections, "As for serve", 2, transport::kMaxConnections);
    flags.number("--max-engines", worker_.max_engines, "As for serve", 1, worker::kMaxEngines);
    // For the worker's config file.
    flags.list(kListenFlags, "HOST:PORT", worker_.network.listen, "");
    flags.choice("--rdma", worker_.network.rdma, rdma_uses(), "");
    flags.text("--drafter", "KIND", workers_drafter_, "");
    flags.text("--target", "DIR_OR_HUB_ID", target_, "");
    flags.text("--python", "PATH", python_, "");
    flags.toggle("--json", json_, "Print one JSON array");
  }

  int run() override {
    const std::vector<ops::Finding> findings =
        ops::examine_machine(rdma_address(), server::buffers_bytes(worker_, geometry()));
    nlohmann::ordered_json all = nlohmann::json::array();
    for (const auto& [subject, verdict, detail, fix] : findings) {
      all.push_back({{"subject", subject}, {"verdict", name_of(verdict)}, {"detail", detail}, {"fix", fix}});
      if (json_) continue;
      print(fmt::format("{:<5} {}: {}\n", name_of(verdict), subject, detail));
      if (!fix.empty()) print(fmt::format("      fix: {}\n", fix));
    }
    if (json_) print_json(all);
    return std::ranges::count(findings, ops::Finding::Verdict::fail, &ops::Finding::verdict) == 0 ? kExitOk
                                                                                                  : kExitBadConfig;
  }

 private:
  /// The checkpoint's, if the drafter is a local folder. Otherwise the one given.
  [[nodiscard]] Geometry geometry() const {
    if (const auto source = DrafterChoice::checkpoint_in(workers_drafter_);
        source && std::filesystem::exists(*source)) {
      const checkpoint::Checkpoint checkpoint(
          {*source, target_, download_with(python_interpreter(python_)), spec_.taps});
      // With the most slots that a worker might choose.
      return checkpoint::spec_for(checkpoint.model(), spec_, {SIZE_MAX}).geometry;
    }
    Geometry given = protocol::overlay(spec_).geometry;
    given.validate();
    return given;
  }

  /// The address on which RDMA must work, if there is one.
  [[nodiscard]] std::optional<transport::Ip> rdma_address() const {
    if (!address_.empty()) return resolve(address_);
    if (worker_.network.rdma != RdmaUse::require) return {};
    const transport::SocketAddress first = transport::HostPort::parse(worker_.network.listen.front()).resolve().front();
    return first.is_wildcard() ? std::nullopt : std::optional(first.ip());
  }

  std::string address_;
  std::string workers_drafter_;
  std::string target_;
  std::string python_;
  PartialSpec spec_;
  ServerOptions worker_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_doctor() { return std::make_unique<Doctor>(); }

}  // namespace dspark::cli
