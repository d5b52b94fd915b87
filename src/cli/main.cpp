// Turns the command line into one subcommand's flags, and runs it.
#include <fcntl.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <list>

#include "base/log.hpp"
#include "base/setting_error.hpp"
#include "cli/command.hpp"
#include "cli/config_file.hpp"
#include "cli/output.hpp"

namespace dspark::cli {
namespace {

class Subcommand {
 public:
  Subcommand(CLI::App& parent, const std::string& name, const std::string& summary, std::unique_ptr<Command> command)
      : command_(std::move(command)), app_(parent.add_subcommand(name, summary)) {
    command_->declare(flags_);
    flags_.add({"--log-level", "debug|info|warn|error|off", "What goes to standard error [info]", set_log_level});
    for (const Flag& flag : flags_.all()) add(flag);
    app_->add_option("--config", config_path_, "Read flags from key = value lines; the command line wins")
        ->type_name("FILE");
    app_->callback([this] {
      for (const Flag& flag : flags_.all()) {
        if (flag.required && !given_.contains(&flag) && app_->count("--config") == 0)
          throw CLI::RequiredError(flag.names);
      }
    });
  }

  [[nodiscard]] bool chosen() const { return app_->parsed(); }

  int run() {
    try {
      if (app_->count("--config") > 0) read_config_file();
      return command_->run();
    } catch (const SettingError& error) {
      return fail(error.what() + name_flags(error.settings()));
    } catch (const std::exception& error) {
      return fail(error.what());
    }
  }

 private:
  /// Every command takes the worker's file. The keys that it has no use for are only checked.
  void read_config_file() {
    const std::unique_ptr<Command> unused_worker = make_serve();
    Flags workers_flags;
    unused_worker->declare(workers_flags);
    apply_config_file(config_path_, {&flags_, &workers_flags}, given_);
  }

  int fail(const std::string& message) {
    log::flush();
    command_->on_failure(message);
    print_error(message);
    return kExitBadConfig;
  }

  /// " (see --this, --that)", for those settings that this command has flags for.
  [[nodiscard]] std::string name_flags(const std::vector<std::string>& settings) const {
    std::string names;
    for (const std::string& setting : settings) {
      if (flags_.find(flag_for(setting)) != nullptr) names += (names.empty() ? "" : ", ") + flag_for(setting);
    }
    return names.empty() ? "" : " (see " + names + ")";
  }

  void add(const Flag& flag) {
    CLI::Option* option = flag.kind == Flag::Kind::toggle ? app_->add_flag(flag.names, flag.help)
                                                          : app_->add_option(flag.names, flag.help);
    option->type_name(flag.value_name);
    option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
    if (flag.kind == Flag::Kind::repeatable && option->get_positional()) option->allow_extra_args();
    if (flag.help.empty()) option->group("");
    option->each([this, &flag](const std::string& value) {
      given_.insert(&flag);
      try {
        flag.set(value);
      } catch (const ConfigError& error) {
        throw CLI::ValidationError(fmt::format("'{}' is not valid: {}", printable(value), error.what()));
      }
    });
  }

  std::unique_ptr<Command> command_;
  CLI::App* app_;
  Flags flags_;
  std::set<const Flag*> given_;
  std::string config_path_;
};

/// If one of them were closed, a socket or the arena would take its number, and the log would be written there.
void open_standard_streams() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (::fcntl(fd, F_GETFD) < 0) std::ignore = ::open("/dev/null", O_RDWR);
  }
}

int run(int argc, char** argv) {
  open_standard_streams();
  CLI::App app("Runs a language model's speculative-decoding drafter for an engine on another machine.", "dsparkd");
  app.set_version_flag("--version", "dsparkd " DSPARK_VERSION);
  app.require_subcommand(0, 1);
  std::list<Subcommand> subcommands;
  subcommands.emplace_back(app, "serve", "Serve drafts over RDMA and TCP", make_serve());
  subcommands.emplace_back(app, "probe", "Time a worker's round trip; safe beside a live engine", make_probe());
  subcommands.emplace_back(app, "bench", "Measure a worker's latency; takes the session", make_bench());
  subcommands.emplace_back(app, "hammer", "Soak a worker and check its drafts; takes the session", make_hammer());
  subcommands.emplace_back(app, "replay", "Compare drafters on an engine's recording; takes the session",
                           make_replay());
  subcommands.emplace_back(app, "doctor", "Check this machine as a home for a worker", make_doctor());
  subcommands.emplace_back(app, "inspect", "Say what a checkpoint is and needs, without loading it", make_inspect());

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    print_error(
        fmt::format("{}; see dsparkd {}--help", error.what(), chosen.empty() ? "" : chosen[0]->get_name() + " "));
    return kExitBadUsage;
  }
  for (Subcommand& subcommand : subcommands) {
    if (subcommand.chosen()) return subcommand.run();
  }
  std::cerr << app.help();
  return kExitBadUsage;
}

}  // namespace
}  // namespace dspark::cli

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only a mistake in declaring a flag throws.
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  const int status = dspark::cli::run(argc, argv);
  dspark::log::flush();
  return status;
}
