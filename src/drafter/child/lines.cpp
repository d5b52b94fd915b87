#include "drafter/child/lines.hpp"

#include "base/log.hpp"
#include "dspark/error.hpp"
#include "protocol/spec_json.hpp"

namespace dspark::child {
namespace {

using nlohmann::json;

constexpr std::array<std::string_view, 4> kEventNames = {"ready", "attached", "error", "progress"};
constexpr std::array<std::string_view, 3> kKindNames = {"config", "request", "backend"};

std::string as_line(const json& object) { return object.dump(-1, ' ', false, json::error_handler_t::replace) + '\n'; }

template <typename Enum, std::size_t kCount>
Enum named(const std::array<std::string_view, kCount>& names, const json& object, const char* key) {
  const auto* found = std::find(names.begin(), names.end(), object.at(key).get<std::string>());
  if (found == names.end()) throw std::runtime_error(std::string("its ") + key + " is unknown");
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

Report parse_report(std::string_view line) try {
  const json object = json::parse(line);
  Report report{named<Report::Event>(kEventNames, object, "event"),
                protocol::whole_from_json<std::uint64_t>(object.at("generation"))};
  if (report.event == Report::Event::ready) {
    report.offer = protocol::offer_from_json(object);
    report.reads_step_ids = object.value("reads_step_ids", false);
    // A child that only repeats the spec that it was given would look for its entries in the wrong place.
    if (report.offer.spec.geometry.max_slots > kMaxSlots && !object.value("many_slots", false)) {
      throw ConfigError("it does not support more than 32 slots; upgrade it, or lower max_slots");
    }
  }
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
  if (report.event == Report::Event::ready) {
    object.update(protocol::offer_to_json(report.offer));
    for (const char* key : {"max_engines", "request_bytes"}) object.erase(key);
    object["many_slots"] = true;
    object["reads_step_ids"] = report.reads_step_ids;
  }
  if (report.event == Report::Event::error) {
    // Escaping grows a byte to six at most. The end of a traceback is the part that says most.
    constexpr std::size_t kMaxMessageBytes = kMaxLineBytes / 8;
    object["kind"] = kKindNames.at(static_cast<std::size_t>(report.kind));
    object["message"] =
        report.message.substr(report.message.size() - std::min(report.message.size(), kMaxMessageBytes));
  }
  return as_line(object);
}

std::string load_line(std::uint64_t generation, const PartialSpec& given, std::int64_t spin_ms) {
  return as_line({{"command", "load"},
                  {"protocol", 1},
                  {"generation", generation},
                  {"spec", protocol::spec_to_json(protocol::overlay(given))},
                  {"given", protocol::given_names(given)},
                  {"spin_ms", spin_ms},
                  {"log_level", log::level_name()},
                  {"accepts_progress", true}});
}

std::string attach_line(std::uint64_t generation) {
  return as_line({{"command", "attach"}, {"generation", generation}});
}

}  // namespace dspark::child
