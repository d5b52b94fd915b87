#include "cli/output.hpp"
#include "cli/tool_command.hpp"
#include "tools/reports.hpp"

namespace dspark::cli {
namespace {

class Probe final : public ToolCommand {
 public:
  int run() override {
    const tools::ProbeReport report = tools::probe(remote(), options_);
    print(wants_json() ? to_json(report) + '\n' : to_text(report));
    return kExitOk;
  }

 private:
  void declare_own(Flags& flags) override {
    flags.number("--count", options_.count, "How many PINGs", 1, 10'000'000);
    flags.toggle("--hello", options_.hello, "Also draft once and print STATS. That needs a session");
  }

  tools::ProbeOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_probe() { return std::make_unique<Probe>(); }

}  // namespace dspark::cli
