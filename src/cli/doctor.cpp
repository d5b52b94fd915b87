#include "ops/doctor.hpp"

#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/command.hpp"
#include "cli/spec_options.hpp"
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
    flags.number("--max-connections", max_connections_, "As for serve", 2, 128);
    flags.toggle("--json", json_, "Print one JSON array");
  }

  int run() override {
    const Geometry geometry = protocol::overlay(spec_).geometry;
    geometry.validate();
    const std::vector<ops::Finding> findings =
        ops::examine_machine(address_.empty() ? std::nullopt : std::optional(resolve(address_)),
                             transport::locked_bytes(worker::message_limits(geometry), max_connections_));
    nlohmann::ordered_json all = nlohmann::json::array();
    for (const auto& [subject, verdict, detail, fix] : findings) {
      all.push_back({{"subject", subject}, {"verdict", name_of(verdict)}, {"detail", detail}, {"fix", fix}});
      if (json_) continue;
      std::cout << fmt::format("{:<5} {}: {}\n", name_of(verdict), subject, detail);
      if (!fix.empty()) std::cout << fmt::format("      fix: {}\n", fix);
    }
    if (json_) std::cout << all.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
    return std::ranges::count(findings, ops::Finding::Verdict::fail, &ops::Finding::verdict) == 0 ? kExitOk
                                                                                                  : kExitBadConfig;
  }

 private:
  std::string address_;
  PartialSpec spec_;
  std::uint32_t max_connections_ = NetworkOptions{}.max_connections;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_doctor() { return std::make_unique<Doctor>(); }

}  // namespace dspark::cli
