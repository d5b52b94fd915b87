#include "cli/spec_options.hpp"

namespace dspark::cli {
namespace {

void parse_field(const std::string& text, bool& flag) { flag = text == "true"; }
void parse_field(const std::string& text, std::uint32_t& number) { number = number_between(text, 0U, UINT32_MAX); }
void parse_field(const std::string& text, Identity& identity) { identity = parse_identity(text); }
void parse_field(const std::string& text, std::vector<std::int32_t>& taps) {
  if (text == "none") return;
  for (const std::string& item : split_list(text)) {
    const auto tap = parse_number<std::int32_t>(item);
    if (!tap) throw ConfigError("give layer numbers between commas, such as 37,38,39");
    taps.push_back(*tap);
  }
}

/// What `serve` takes for a field of a checkpoint's spec that no flag gives.
std::string_view checkpoint_default(std::string_view field) {
  if (field == "window") return "2048 or its sliding window, as memory allows";
  if (field == "max_slots") return "as many as fit in memory";
  if (field == "max_rows") return "2048 or more";
  if (field == "num_spec") return "its whole block, or else 3";
  if (field == "max_model_len" || field == "markov_identity") return "the same";
  return "its own";
}

}  // namespace

void declare_spec(Flags& flags, PartialSpec& given, const std::optional<Spec>& defaults) {
  protocol::for_each_field([&]<typename Owner, typename T>(const protocol::Field<Owner, T>& field) {
    constexpr bool kIsIdentity = std::is_same_v<T, Identity>;
    const std::string by_default =
        defaults
            ? fmt::format("{}; for a checkpoint, {}", kIsIdentity ? "zeros" : protocol::to_text(field.in(*defaults)),
                          checkpoint_default(field.name))
            : "the worker's";
    flags.add({flag_for(field.name),
               kIsIdentity             ? "HEX"
               : std::is_integral_v<T> ? "N"
                                       : "N,N,...",
               fmt::format("{} [{}]", field.meaning, by_default),
               [&target = given.*field.given](const std::string& text) { parse_field(text, target.emplace()); },
               std::is_same_v<T, bool> ? Flag::Kind::toggle : Flag::Kind::value});
  });
}

}  // namespace dspark::cli
