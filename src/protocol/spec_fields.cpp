#include "protocol/spec_fields.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/setting_error.hpp"

namespace dspark::protocol {

std::string to_text(bool flag) { return flag ? "true" : "false"; }
std::string to_text(std::uint32_t number) { return std::to_string(number); }
std::string to_text(const std::vector<std::int32_t>& taps) {
  return taps.empty() ? "none" : fmt::format("{}", fmt::join(taps, ","));
}
std::string to_text(const Identity& identity) { return to_hex(identity); }

std::vector<std::string> given_names(const PartialSpec& given) {
  std::vector<std::string> names;
  for_each_field([&](const auto& field) {
    if (given.*field.given) names.emplace_back(field.name);
  });
  return names;
}

Spec overlay(const PartialSpec& given, Spec base) {
  for_each_field([&](const auto& field) { field.in(base) = (given.*field.given).value_or(field.in(base)); });
  return base;
}

Spec reconcile(const PartialSpec& given, const Spec& declared) {
  Spec spec = overlay(given, declared);
  for_each_field([&](const auto& field) {
    if (!field.kInGeometry || field.in(spec) == field.in(declared)) return;
    throw SettingError({field.name}, fmt::format("{} {} contradicts the drafter, which has {}; leave it out",
                                                 field.name, to_text(field.in(spec)), to_text(field.in(declared))));
  });
  if (spec.max_model_len > declared.max_model_len) {
    throw SettingError({"max_model_len"}, fmt::format("max_model_len {} is above the drafter's limit; give at most {}",
                                                      spec.max_model_len, declared.max_model_len));
  }
  return spec;
}

}  // namespace dspark::protocol
