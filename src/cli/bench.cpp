#include "cli/output.hpp"
#include "cli/tool_command.hpp"
#include "tools/reports.hpp"

namespace dspark::cli {
namespace {

class Bench final : public ToolCommand {
 public:
  int run() override {
    const tools::BenchReport report = tools::bench(remote(), options_);
    print(wants_json() ? to_json(report) + '\n' : to_text(report, !no_histogram_));
    return kExitOk;
  }

 private:
  void declare_own(Flags& flags) override {
    flags.add({"--shapes", "SHAPE,...", "ping or REQUESTSxROWS [ping,1x1,1x6,4x5,1x128,4x128, cut to the geometry]",
               [this](const std::string& value) {
                 for (const std::string& item : split_list(value)) options_.shapes.push_back(tools::Shape::parse(item));
               },
               Flag::Kind::repeatable});
    flags.number("--rounds", options_.rounds, "Timed rounds of each shape", 1, 10'000'000);
    flags.number("--warmup", options_.warmup, "Untimed rounds before them");
    flags.duration<std::chrono::milliseconds>("--cadence-ms", options_.cadence,
                                              "From one round's start to the next; 0 is back to back");
    flags.toggle("--no-histogram", no_histogram_, "Print the table alone");
  }

  tools::BenchOptions options_;
  bool no_histogram_ = false;
};

}  // namespace

std::unique_ptr<Command> make_bench() { return std::make_unique<Bench>(); }

}  // namespace dspark::cli
