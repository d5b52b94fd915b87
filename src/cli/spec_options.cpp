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

}  // namespace

void declare_spec(Flags& flags, PartialSpec& given, const std::optional<Spec>& defaults) {
  protocol::for_each_field([&]<typename Owner, typename T>(const protocol::Field<Owner, T>& field) {
    constexpr bool kIsIdentity = std::is_same_v<T, Identity>;
    flags.add({flag_for(field.name),
               kIsIdentity             ? "HEX"
               : std::is_integral_v<T> ? "N"
                                       : "N,N,...",
               fmt::format("{} [{}]", field.meaning,
                           !defaults     ? "the worker's"
                           : kIsIdentity ? "zeros"
                                         : protocol::to_text(field.in(*defaults))),
               [&target = given.*field.given](const std::string& text) { parse_field(text, target.emplace()); },
               std::is_same_v<T, bool> ? Flag::Kind::toggle : Flag::Kind::value});
  });
}

}  // namespace dspark::cli
