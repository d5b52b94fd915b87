#include <fstream>

#include "cli/output.hpp"
#include "cli/tool_command.hpp"
#include "tools/plot.hpp"
#include "tools/reports.hpp"

namespace dspark::cli {
namespace {

constexpr int kExitRegressed = 44;

class Bench final : public ToolCommand {
 public:
  int run() override { return is_serving_ ? run_serving() : run_shapes(); }

 private:
  int run_serving() {
    if (options_.open_loop || with_samples_ || !baseline_path_.empty() || !plot_path_.empty()) {
      throw ConfigError("--open-loop, --baseline, --samples and --plot are for shapes; leave them or --serving out");
    }
    const tools::ServingReport report = tools::bench_serving(remote(), serving_);
    print(wants_json() ? to_json(report) + '\n' : to_text(report));
    return kExitOk;
  }

  int run_shapes() {
    if (!serving_flag_.empty())
      throw ConfigError(fmt::format("{} is for --serving; add that, or leave it out", serving_flag_));
    if (options_.open_loop && options_.cadence == Duration{}) throw ConfigError("--open-loop needs --cadence-ms");
    if (with_samples_ && !wants_json()) throw ConfigError("--samples needs --json");
    std::optional<tools::Baseline> baseline;
    if (!baseline_path_.empty()) baseline.emplace(baseline_path_, options_);

    tools::BenchReport report = tools::bench(remote(), options_);
    std::vector<tools::Comparison> comparisons;
    try {
      if (!plot_path_.empty()) write_plot(report);
      if (baseline) comparisons = baseline->compare(report);
    } catch (const ConfigError& error) {
      // The figures took time to get, so they are printed all the same.
      if (report.error.empty()) report.error = error.what();
    }
    print(wants_json() ? to_json(report, comparisons, with_samples_) + '\n'
                       : to_text(report, comparisons, !no_histogram_));
    if (!report.error.empty()) {
      print_error(report.error);
      return kExitBadConfig;
    }
    return std::ranges::any_of(comparisons, &tools::Comparison::has_regressed) ? kExitRegressed : kExitOk;
  }

  void write_plot(const tools::BenchReport& report) const {
    if (std::ofstream(plot_path_) << tools::plot(report) << std::flush) return;
    throw ConfigError(fmt::format("cannot write {}: {}; give another --plot", printable(plot_path_),
                                  std::generic_category().message(errno)));
  }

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
    flags.toggle("--open-loop", options_.open_loop, "Count each round from when the cadence made it due");
    flags.text("--baseline", "FILE", baseline_path_, "An earlier --json; exit with 44 if this run is clearly slower");
    flags.toggle("--samples", with_samples_, "Put every round's time in the JSON");
    flags.text("--plot", "FILE", plot_path_, "Write an SVG of the times by percentile");
    flags.toggle("--no-histogram", no_histogram_, "Print the table alone");
    declare_serving(flags);
  }

  void declare_serving(Flags& flags) {
    using std::chrono::duration_cast;
    using Milliseconds = std::chrono::duration<double, std::milli>;
    constexpr std::uint32_t kMostTokens = 1 << 24;
    constexpr double kDayMs = 86'400'000;
    const auto add = [&](const std::string& name, const char* value_name, const char* help, auto set) {
      flags.add(
          {name, value_name, fmt::format("With --serving: {}", help), [this, name, set](const std::string& value) {
             set(value);
             serving_flag_ = name;
           }});
    };
    flags.toggle("--serving", is_serving_, "In place of shapes, run engines whose prompts keep arriving");
    add("--engines", "N", "how many [1]", [this](auto& value) { serving_.engines = number_between(value, 1U, 64U); });
    add("--requests", "N", "at once in each engine [its share of the slots]",
        [this](auto& value) { serving_.requests = number_between(value, 1U, kMaxExtendedSlots); });
    add("--prompt-tokens", "N[-N]", "a prompt's length, or its range [256-8192]", [this](auto& value) {
      const auto [from, to] = split_once(value, '-');
      const std::uint32_t shortest = serving_.traffic.shortest_prompt = number_between(from, 1U, kMostTokens);
      serving_.traffic.longest_prompt = to.empty() ? shortest : number_between(to, shortest, kMostTokens);
    });
    add("--answer-tokens", "N", "an answer's mean length [256]",
        [this](auto& value) { serving_.traffic.answer_tokens = number_between(value, 2U, kMostTokens); });
    add("--step-ms", "MS", "the engine's time between two rounds [25]", [this](auto& value) {
      serving_.step = duration_cast<Duration>(Milliseconds(number_between(value, 0.0, kDayMs)));
    });
    add("--deadline-ms", "MS", "of every round [50]", [this](auto& value) {
      serving_.deadline = duration_cast<std::chrono::microseconds>(Milliseconds(number_between(value, 1.0, kDayMs)));
    });
    add("--seconds", "S", "how long to measure [10]", [this](auto& value) {
      serving_.length = duration_cast<Duration>(Milliseconds(1000 * number_between(value, 0.1, 3600.0)));
    });
  }

  tools::BenchOptions options_;
  std::string baseline_path_;
  std::string plot_path_;
  bool with_samples_ = false;
  bool no_histogram_ = false;
  bool is_serving_ = false;
  tools::ServingOptions serving_;
  /// The last of its flags that was given.
  std::string serving_flag_;
};

}  // namespace

std::unique_ptr<Command> make_bench() { return std::make_unique<Bench>(); }

}  // namespace dspark::cli
