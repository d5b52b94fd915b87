#include "cli/spec_options.hpp"

namespace dspark::cli {
namespace {

std::vector<std::int32_t> parse_taps(const std::string& text) {
  std::vector<std::int32_t> taps;
  for (const std::string& item : split_list(text)) {
    const auto tap = parse_number<std::int32_t>(item);
    if (!tap) throw ConfigError("give layer numbers between commas, such as 37,38,39");
    taps.push_back(*tap);
  }
  return taps;
}

}  // namespace

void declare_spec(Flags& flags, SpecFlags& spec, const Spec& defaults) {
  const Geometry& shape = defaults.geometry;
  const auto number = [&flags](const char* name, std::optional<std::uint32_t>& target, const char* help,
                               std::uint32_t fallback) {
    flags.number(name, target, fmt::format("{} [{}]", help, fallback));
  };
  flags.add({"--identity", "HEX", "The drafter's identity: 64 hex digits [zeros]",
             [&spec](const std::string& value) { spec.identity = parse_identity(value); }});
  flags.add({"--markov-identity", "HEX", "The Markov head's identity [zeros]",
             [&spec](const std::string& value) { spec.markov_identity = parse_identity(value); }});
  number("--hidden", spec.hidden, "The target's hidden size", shape.hidden);
  flags.add({"--taps", "N,N,...", "The target's layers that make a row [37,38,39]",
             [&spec](const std::string& value) { spec.taps = parse_taps(value); }});
  number("--window", spec.window, "Positions that the drafter sees", shape.window);
  number("--num-spec", spec.num_spec, "Drafts per request and round", shape.num_spec);
  number("--vocab-size", spec.vocab_size, "Tokens in the vocabulary", shape.vocab_size);
  number("--noise-token", spec.noise_token, "The drafter's mask token", shape.noise_token);
  number("--max-slots", spec.max_slots, "Requests at once, up to 32", shape.max_slots);
  number("--max-rows", spec.max_rows, "Rows in one step, at least the window", shape.max_rows);
  number("--max-model-len", spec.max_model_len, "The highest position", defaults.max_model_len);
}

}  // namespace dspark::cli
