#include "cli/inject_option.hpp"

#include <strings.h>

#include "cli/flags.hpp"
#include "dspark/spec.hpp"

namespace dspark::cli {
namespace {

constexpr double kLongestDelayMs = 3'600'000;

/// Any status but OK, by its name in either case.
template <typename Status>
Status parse_status(std::string_view name, Status last) {
  std::string known;
  for (int value = 1; value <= static_cast<int>(last); ++value) {
    const std::string_view candidate = to_string(static_cast<Status>(value));
    if (name.size() == candidate.size() && ::strncasecmp(name.data(), candidate.data(), name.size()) == 0) {
      return static_cast<Status>(value);
    }
    known += fmt::format("{}{}", value == 1 ? "" : ", ", candidate);
  }
  throw ConfigError("the status is one of " + known);
}

}  // namespace

void add_fault(std::string_view text, Faults& faults) {
  const auto [fault, how_often] = split_once(text, ':');
  if (!how_often.empty() && how_often != "once") throw ConfigError(fmt::format("give {}", kFaultForms));
  const Times times = how_often.empty() ? Times::always : Times::once;
  const auto [kind, value] = split_once(fault, '=');
  if (kind == "delay" && times == Times::always) {
    faults.delay =
        std::chrono::microseconds(static_cast<std::int64_t>(1000 * number_between(value, 0.0, kLongestDelayMs)));
  } else if (kind == "status" || kind == "hello-status") {
    Faults::Refusal& refusal = kind == "status" ? faults.step : faults.hello;
    refusal = {times, parse_status(value, FrameStatus::unsupported_op)};
  } else if (kind == "entry") {
    const auto [name, slot] = split_once(value, '@');
    faults.entry = {times, parse_status(name, EntryStatus::internal)};
    if (name.size() < value.size()) faults.entry.slot = number_between(slot, 0U, kMaxExtendedSlots - 1);
  } else if (fault == "drop") {
    faults.drop = times;
  } else {
    throw ConfigError(fmt::format("give {}", kFaultForms));
  }
}

}  // namespace dspark::cli
