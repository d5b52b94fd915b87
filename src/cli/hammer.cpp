#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/output.hpp"
#include "cli/tool_command.hpp"
#include "tools/reports.hpp"

namespace dspark::cli {
namespace {

using Verdict = tools::HammerReport::Verdict;

constexpr int kExitCorrupt = 42, kExitBadBaseline = 43;

tools::Traffic parse_traffic(std::string_view name) {
  const auto* found = std::ranges::find(tools::kTrafficNames, name);
  if (found != tools::kTrafficNames.end()) return static_cast<tools::Traffic>(found - tools::kTrafficNames.begin());
  throw ConfigError(fmt::format("the kinds are {}", fmt::join(tools::kTrafficNames, ", ")));
}

class Hammer final : public ToolCommand {
 public:
  int run() override {
    const tools::HammerReport report = tools::hammer(remote(), options_);
    print(wants_json() ? to_json(report) + '\n' : to_text(report));
    if (report.verdict == Verdict::worker_lost) {
      print_error(report.cause);
      return kExitBadConfig;
    }
    if (report.verdict == Verdict::clean) return kExitOk;
    return report.verdict == Verdict::corrupt ? kExitCorrupt : kExitBadBaseline;
  }

 private:
  void declare_own(Flags& flags) override {
    flags.add({"--rounds", "N",
               fmt::format("How many rounds [{}; with --seconds, no limit]", tools::HammerOptions::kDefaultRounds),
               [this](const std::string& value) { options_.rounds = number_between(value, 1U, UINT32_MAX); }});
    flags.add({"--seconds", "N", "Begin no round after this long", [this](const std::string& value) {
                 const std::chrono::duration<double> seconds(number_between(value, 0.0, 1e8));
                 options_.duration = std::chrono::ceil<Duration>(seconds);
               }});
    flags.number("--engines", options_.engines, "How many to run side by side, each with a session", 1, 64);
    flags.number("--seed", options_.seed, "The same seed gives the same traffic");
    flags.add({"--skip", "KIND,...", fmt::format("Leave out some of {}", fmt::join(tools::kTrafficNames, ", ")),
               [this](const std::string& value) {
                 for (const std::string& name : split_list(value)) options_.skip.insert(parse_traffic(name));
               },
               Flag::Kind::repeatable});
    flags.duration<std::chrono::seconds>("--idle-seconds", options_.idle, "The length of an idle gap");
    flags.choice("--expect", options_.expect_hash, {{"canary", false}, {"hash", true}},
                 "hash also checks every reply, and needs the hash drafter");
  }

  tools::HammerOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_hammer() { return std::make_unique<Hammer>(); }

}  // namespace dspark::cli
