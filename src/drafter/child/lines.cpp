#include "drafter/child/lines.hpp"

#include <limits>
#include <nlohmann/json.hpp>

namespace dspark::child {
namespace {

using nlohmann::json;

constexpr std::array<std::string_view, 3> kEventNames = {"ready", "attached", "error"};
constexpr std::array<std::string_view, 3> kKindNames = {"config", "request", "backend"};

std::string as_line(const json& object) { return object.dump(-1, ' ', false, json::error_handler_t::replace) + '\n'; }

template <typename Enum>
Enum named(const std::array<std::string_view, 3>& names, const json& object, const char* key) {
  const auto* found = std::find(names.begin(), names.end(), object.at(key).get<std::string>());
  if (found == names.end()) throw std::runtime_error(std::string("its ") + key + " is unknown");
  return static_cast<Enum>(found - names.begin());
}

/// The library's own conversion would wrap or round a number that does not fit.
template <typename T>
T whole(const json& value) {
  const bool fits = value.is_number_unsigned()
                        ? std::in_range<T>(value.get<std::uint64_t>())
                        : value.is_number_integer() && std::in_range<T>(value.get<std::int64_t>());
  if (!fits) throw std::runtime_error("a number is not a whole one in range");
  return value.get<T>();
}

json spec_object(const Spec& spec) {
  const Geometry& geometry = spec.geometry;
  return {{"geometry",
           {{"hidden", geometry.hidden},
            {"taps", geometry.taps},
            {"window", geometry.window},
            {"num_spec", geometry.num_spec},
            {"vocab_size", geometry.vocab_size},
            {"noise_token", geometry.noise_token},
            {"max_slots", geometry.max_slots},
            {"max_rows", geometry.max_rows}}},
          {"identity", to_hex(spec.identity)},
          {"markov_identity", to_hex(spec.markov_identity)},
          {"max_model_len", spec.max_model_len},
          {"offers_greedy", spec.offers_greedy},
          {"offers_margins", spec.offers_margins},
          {"offers_sampling", spec.offers_sampling}};
}

Spec spec_of(const json& object) {
  const json& shape = object.at("geometry");
  const auto number = [&](const char* key) { return whole<std::uint32_t>(shape.at(key)); };
  Geometry geometry{number("hidden"),     {},
                    number("window"),     number("num_spec"),
                    number("vocab_size"), number("noise_token"),
                    number("max_slots"),  number("max_rows")};
  for (const json& tap : shape.at("taps").get_ref<const json::array_t&>())
    geometry.taps.push_back(whole<std::int32_t>(tap));
  geometry.validate();
  return {std::move(geometry),
          parse_identity(object.at("identity").get<std::string>()),
          parse_identity(object.at("markov_identity").get<std::string>()),
          whole<std::uint32_t>(object.at("max_model_len")),
          object.at("offers_greedy").get<bool>(),
          object.at("offers_margins").get<bool>(),
          object.at("offers_sampling").get<bool>()};
}

}  // namespace

Report parse_report(std::string_view line) try {
  const json object = json::parse(line);
  Report report{named<Report::Event>(kEventNames, object, "event"), whole<std::uint64_t>(object.at("generation"))};
  if (report.event == Report::Event::ready) report.spec = spec_of(object.at("spec"));
  if (report.event == Report::Event::error) {
    report.kind = named<Report::Kind>(kKindNames, object, "kind");
    report.message = object.at("message").get<std::string>();
  }
  return report;
} catch (const json::exception& error) {
  throw std::runtime_error(error.what());
}

std::string to_line(const Report& report) {
  json object = {{"event", kEventNames.at(static_cast<std::size_t>(report.event))}, {"generation", report.generation}};
  if (report.event == Report::Event::ready) object["spec"] = spec_object(report.spec);
  if (report.event == Report::Event::error) {
    // Escaping grows a byte to six at most. The end of a traceback is the part that says most.
    constexpr std::size_t kMaxMessageBytes = kMaxLineBytes / 8;
    object["kind"] = kKindNames.at(static_cast<std::size_t>(report.kind));
    object["message"] =
        report.message.substr(report.message.size() - std::min(report.message.size(), kMaxMessageBytes));
  }
  return as_line(object);
}

std::string load_line(std::uint64_t generation, const SpecFlags& flags, std::int64_t spin_ms) {
  return as_line({{"command", "load"},
                  {"protocol", 1},
                  {"generation", generation},
                  {"spec", spec_object(flags.over({}))},
                  {"given", flags.given()},
                  {"spin_ms", spin_ms}});
}

std::string attach_line(std::uint64_t generation) {
  return as_line({{"command", "attach"}, {"generation", generation}});
}

std::string to_json(const Spec& spec) { return spec_object(spec).dump(); }

Spec parse_spec(std::string_view text) { return spec_of(json::parse(text)); }

}  // namespace dspark::child
