#include <fmt/ranges.h>

#include <numeric>

#include "base/allowance.hpp"
#include "base/text.hpp"
#include "cli/command.hpp"
#include "cli/drafter_choice.hpp"
#include "cli/hub.hpp"
#include "cli/output.hpp"
#include "cli/spec_options.hpp"
#include "drafter/checkpoint/checkpoint.hpp"
#include "drafter/checkpoint/spec.hpp"
#include "protocol/spec_json.hpp"

namespace dspark::cli {
namespace {

using Summary = nlohmann::ordered_json;

Summary memory_of(const checkpoint::Config& config, const Geometry& geometry) {
  std::size_t in_matrices = 0;
  std::size_t in_tables = 0;
  for (const checkpoint::Needed& tensor : needed_tensors(config)) {
    (tensor.is_matrix ? in_matrices : in_tables) +=
        std::accumulate(tensor.shape.begin(), tensor.shape.end(), std::size_t{1}, std::multiplies());
  }
  const std::size_t position_bytes = config.model.cached_width() * sizeof(float);
  const std::size_t rescored = config.model.draft_vocab_size * (config.model.hidden + config.model.markov_rank);
  // For every 256 weights, an int4 matrix has 12 bytes of scale, and an int8 one or a 2-bit head has 4.
  return {{"parameters", in_matrices + in_tables},
          {"weights_bf16_bytes", 2 * (in_matrices + in_tables)},
          {"weights_int8_bytes", in_matrices + in_matrices / 64 + 2 * in_tables},
          {"weights_int4_bytes", (in_matrices - rescored) * 35 / 64 + rescored * 17 / 64 + 2 * (in_tables + rescored)},
          {"row_bytes", geometry.row_bytes()},
          {"cache_bytes_per_position", position_bytes},
          {"full_cache_bytes", position_bytes * geometry.window * geometry.max_slots}};
}

void print_text(const Summary& summary, const Geometry& geometry) {
  const auto line = [](std::string_view label, const std::string& text) {
    print(fmt::format("{:<11} {}\n", label, text));
  };
  const Summary& memory = summary["memory"];
  const auto mib = [&](const char* key) { return mib_text(memory[key].get<std::size_t>()); };
  line("packaging", fmt::format("{}, with {} layers and {} parameters", summary["packaging"].get<std::string>(),
                                summary["layers"].dump(), memory["parameters"].dump()));
  line("served by", fmt::format("{}:", fmt::join(summary["served_by"].get<std::vector<std::string>>(), ": and ")));
  line("target", fmt::format("hidden size {}, vocabulary {}, taps {}", geometry.hidden, geometry.vocab_size,
                             fmt::join(geometry.taps, ",")));
  line("serves", fmt::format("{} drafts a round, a window of {}, {} slots", geometry.num_spec, geometry.window,
                             geometry.max_slots));
  if (!summary["tensors_checked"]) {
    line("tensors", "not checked, since they are on the hub");
  } else if (const auto tables = summary["borrows"].get<std::vector<std::string>>(); !tables.empty()) {
    line("borrows", fmt::format("{} from {}", fmt::join(tables, " and "),
                                summary["target"].is_null() ? "its target, which --target must give"
                                                            : summary["target"].get<std::string>()));
  }
  line("weights", fmt::format("{} in bfloat16, {} in int8, about {} in int4", mib("weights_bf16_bytes"),
                              mib("weights_int8_bytes"), mib("weights_int4_bytes")));
  if (memory.contains("weights_stored_bytes")) {
    line("quantised",
         fmt::format("{} as stored, which is how the experts stay in memory", mib("weights_stored_bytes")));
  }
  line("a position", fmt::format("{} bytes on the wire, {} in the cache (half that in bfloat16)", geometry.row_bytes(),
                                 memory["cache_bytes_per_position"].dump()));
  line("cache", fmt::format("{} with every window full", mib("full_cache_bytes")));
}

class Inspect final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.text("source", "DIR_OR_HUB_ID", source_.drafter, "The checkpoint").required = true;
    flags.text("--drafter", "KIND", workers_drafter_, "");
    flags.text("--target", "DIR_OR_HUB_ID", source_.target, "As for serve; a folder's tables are checked");
    declare_spec(flags, given_);
    flags.text("--python", "PATH", python_, "The interpreter that fetches a hub id [$DSPARKD_PYTHON, else python3]");
    flags.toggle("--json", json_, "Print one JSON object");
  }

  int run() override {
    if (source_.drafter.empty()) source_.drafter = DrafterChoice::checkpoint_in(workers_drafter_).value_or("");
    if (source_.drafter.empty()) throw ConfigError("the config file's drafter has no checkpoint; give one");
    source_.download = download_with(python_interpreter(python_));
    source_.taps = given_.taps;
    checkpoint::Checkpoint checkpoint(source_);
    // Reading a header on the hub would download the whole file.
    if (!checkpoint.is_on_hub()) {
      checkpoint.open_weights();
      const std::string target = checkpoint.target();
      if (!target.empty() && (!checkpoint::is_hub_id(target) || std::filesystem::exists(target))) checkpoint.borrow();
    }
    const Summary least = memory_of(checkpoint.config(), {});
    const std::size_t free_bytes = memory_room().bytes;
    const Spec spec =
        checkpoint::spec_for(checkpoint.model(), given_,
                             {free_bytes - std::min(free_bytes, least["weights_bf16_bytes"].get<std::size_t>()),
                              least["cache_bytes_per_position"].get<std::size_t>()});
    Summary summary = {
        {"supported", true},
        {"packaging", checkpoint.config().packaging.name},
        {"served_by", checkpoint.model().runs_natively() ? Summary{"dspark", "torch"} : Summary::array({"torch"})},
        {"layers", checkpoint.model().layers.size()},
        {"geometry", protocol::spec_to_json(spec)["geometry"]},
        {"tensors_checked", !checkpoint.is_on_hub()},
        {"borrows", checkpoint.is_on_hub() ? Summary() : Summary(checkpoint.borrowed())},
        {"target", checkpoint.target().empty() ? Summary() : Summary(checkpoint.target())},
        {"memory", memory_of(checkpoint.config(), spec.geometry)},
    };
    if (checkpoint.model().is_quantised) summary["memory"]["weights_stored_bytes"] = checkpoint.stored_bytes();
    json_ ? print_json(summary) : print_text(summary, spec.geometry);
    return kExitOk;
  }

  void on_failure(std::string_view message) override {
    if (json_) print_json({{"supported", false}, {"error", message}});
  }

 private:
  checkpoint::Source source_;
  std::string workers_drafter_;
  PartialSpec given_;
  std::string python_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_inspect() { return std::make_unique<Inspect>(); }

}  // namespace dspark::cli
