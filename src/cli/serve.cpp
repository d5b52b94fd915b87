#include <sys/signalfd.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "base/log.hpp"
#include "base/memory.hpp"
#include "cli/command.hpp"
#include "cli/drafter_choice.hpp"
#include "cli/inject_option.hpp"
#include "cli/output.hpp"
#include "cli/systemd.hpp"
#include "dspark/server.hpp"
#include "protocol/spec_json.hpp"
#include "server/exit.hpp"
#include "server/options.hpp"
#include "transport/server/network_transport.hpp"
#include "transport/wire/priority.hpp"
#include "worker/worker.hpp"

namespace dspark::cli {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

/// Well within any systemd watchdog or --idle-unload that makes sense.
constexpr Duration kTick = 250ms;

/// Loading a model can take minutes, and there is nothing to finish yet. A child's group dies with the worker.
void exit_at_once_on_signals() {
  for (const int stop : {SIGTERM, SIGINT}) std::ignore = std::signal(stop, [](int) { std::_Exit(kExitOk); });
  std::ignore = std::signal(SIGHUP, [](int) {});
}

Fd queue_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&signals, number);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return checked_fd(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd");
}

/// What can be told without loading the model is checked first, while the old child can still be kept.
void reload(const DrafterChoice& choice, child::Supervisor& supervisor) try {
  if (std::optional<Spec> spec = choice.check(supervisor.options().reload_beside)) {
    const Geometry& first = supervisor.first_offer().spec.geometry;
    spec->geometry.window = first.window;
    spec->geometry.max_slots = first.max_slots;
    spec->geometry.max_rows = first.max_rows;
    supervisor.require_same_geometry(*spec);
  }
  supervisor.reload();
} catch (const std::exception& error) {
  log::error("the new drafter did not load, so the old one stays: {}", error.what());
}

void serve_until_stopped(const Fd& signals, const Server& server, const DrafterChoice& choice,
                         child::Supervisor* supervisor) {
  const bool watched = systemd_is_watching();
  for (;;) {
    pollfd signalled{signals.get(), POLLIN, 0};
    poll_until({&signalled, 1}, watched || supervisor != nullptr ? Clock::now() + kTick : kNever);
    if (watched) notify_systemd("WATCHDOG=1");
    if (supervisor != nullptr && server.engine_connected()) supervisor->keep_loaded();

    signalfd_siginfo signal{};
    if (::read(signals.get(), &signal, sizeof signal) != sizeof signal) continue;
    if (signal.ssi_signo != SIGHUP) return;
    if (supervisor != nullptr) {
      reload(choice, *supervisor);
    } else {
      log::warn("SIGHUP reloads only a drafter in a child process; restart the worker to load another model");
    }
  }
}

/// --check may run beside the worker itself, which holds the real ports.
ServerOptions on_free_ports(ServerOptions options) {
  const auto free = [](std::string& address) {
    address = transport::HostPort{transport::HostPort::parse(address).host, 0}.text();
  };
  std::ranges::for_each(options.network.listen, free);
  if (!options.metrics.empty()) free(options.metrics);
  return options;
}

class Serve final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.toggle("--check", check_only_, "Check the flags and exit, without loading the model; safe beside a worker");
    declare_network(flags);
    drafter_.declare(flags);
    flags.text("--name", "TEXT", options_.name, "What clients see in HELLO and STATS");
    flags.number("--max-engines", options_.max_engines, "How many engines share the slots", 1, worker::kMaxEngines);
    flags.choice("--reload", reload_beside_, {{"replace", false}, {"beside", true}},
                 "On SIGHUP, beside loads the new child while the old one serves");
    flags.duration<std::chrono::seconds>("--drain-s", drain_timeout_,
                                         "How long SIGTERM waits for a pool's clients to move");
    flags.number("--cpu", options_.cpu, "Pin the data thread to this core");
    flags.duration<milliseconds>("--step-timeout-ms", options_.step_timeout, "When a drafter counts as hung", 1);
    flags.text("--status-file", "PATH", options_.status_file, "Write STATS here every 5 s");
    flags.text("--metrics", "HOST:PORT", options_.metrics, "Serve /metrics, /healthz and /readyz");
    flags.list("--metrics-allow", "CIDR", options_.metrics_allow,
               "Who may reach that port; repeatable. Needed off loopback");
    flags.add({"--inject", "FAULT", fmt::format("For testing clients; repeatable: {}", kFaultForms),
               [this](const std::string& value) {
                 for (const std::string& fault : split_list(value)) add_fault(fault, options_.faults);
               },
               Flag::Kind::repeatable});

    // PLI Labs' spellings.
    flags.toggle("--no-rdma", no_rdma_, "");
    flags.add({"--ofl-dir", "DIR", "", [](const std::string&) {}});
    flags.duration<milliseconds>("--delay-ms", options_.faults.delay, "");
  }

  int run() override {
    exit_at_once_on_signals();
    if (no_rdma_ && options_.network.rdma == RdmaUse::require) {
      throw ConfigError("--no-rdma contradicts --rdma require; leave one out");
    }
    if (no_rdma_) options_.network.rdma = RdmaUse::off;
    // Before the model, which may take minutes to load.
    server::check_options(check_only_ ? on_free_ports(options_) : options_);
    const std::optional<Spec> known = drafter_.check(reload_beside_);
    known ? check_with(*known) : worker::check_spec(drafter_.most_lenient_spec(), options_.max_engines);
    if (check_only_) {
      print_json({{"valid", true}});
      return kExitOk;
    }
    options_.on_drafter_dead = server::exit_for_failed_drafter;
    const auto [drafter, supervisor] = drafter_.load(
        {.step_timeout = options_.step_timeout, .spin = options_.network.spin, .reload_beside = reload_beside_});
    const nlohmann::ordered_json spec =
        protocol::spec_to_json(worker::Sizes(drafter->spec(), options_.max_engines).offered);
    Server server(options_, *drafter);

    const Fd signals = queue_signals();
    nlohmann::ordered_json ready = {{"ready", true}, {"port", server.port()}, {"endpoints", server.endpoints()}};
    if (server.metrics_port() != 0) ready["metrics_port"] = server.metrics_port();
    ready["spec"] = spec;
    print_json(ready);
    notify_systemd("READY=1");
    serve_until_stopped(signals, server, drafter_, supervisor);
    notify_systemd("STOPPING=1");
    server.drain(std::chrono::ceil<milliseconds>(drain_timeout_));
    return kExitOk;
  }

  void on_failure(std::string_view message) override {
    print_json({{check_only_ ? "valid" : "ready", false}, {"error", {{"kind", "config"}, {"message", message}}}});
  }

 private:
  void check_with(const Spec& spec) const {
    worker::check_spec(spec, options_.max_engines);
    // Under --check, the running worker still holds the memory that its successor will get.
    if (check_only_) return;
    require_room_for_arena(server::buffers_bytes(options_, spec.geometry));
  }

  void declare_network(Flags& flags) {
    NetworkOptions& network = options_.network;
    flags.list(kListenFlags, "HOST:PORT", network.listen, "Repeatable; port 0 picks one");
    flags.list("--allow", "CIDR", network.allow, "Who may connect; repeatable. Off loopback, give this or a key");
    flags.text("--key-file", "PATH", network.key_file, "A shared secret; peers without it are not served");
    flags.choice("--rdma", network.rdma, rdma_uses(), "auto serves TCP alone where there is no device");
    flags.text("--rdma-device", "NAME", network.rdma_device, "The device that must carry the listen address");
    flags.number("--gid-index", network.gid_index, "The GID that must carry the listen address");
    flags.number("--traffic-class", network.traffic_class, "Of RDMA packets");
    flags.number("--service-level", network.service_level, "Of RDMA packets", 0, transport::kMaxServiceLevel);
    flags.choice("--tcp-io", network.tcp_io,
                 {{"auto", TcpIo::automatic}, {"uring", TcpIo::uring}, {"sockets", TcpIo::sockets}},
                 "auto takes io_uring from 11 connections on, where it is faster");
    flags.number("--max-connections", network.max_connections,
                 "Admitted at once, 2 to 128 [3 more than --max-engines]");
    flags.duration<milliseconds>("--spin-ms", network.spin, "How long to poll after a request before sleeping");
  }

  ServerOptions options_;
  DrafterChoice drafter_;
  bool check_only_ = false;
  bool no_rdma_ = false;
  bool reload_beside_ = false;
  Duration drain_timeout_ = 5s;
};

}  // namespace

std::unique_ptr<Command> make_serve() { return std::make_unique<Serve>(); }

}  // namespace dspark::cli
