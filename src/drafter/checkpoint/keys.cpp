#include "drafter/checkpoint/keys.hpp"

#include <fmt/format.h>

#include <cfloat>

#include "dspark/error.hpp"

namespace dspark::checkpoint {

std::size_t Setting::integer(const Bounds& bounds) const {
  std::optional<std::size_t> number = given() ? std::nullopt : bounds.if_absent;
  if (value.is_number_unsigned()) number = value.get<std::size_t>();
  if (!number || *number < bounds.lowest || *number > bounds.highest) {
    refuse(fmt::format("an integer from {} to {}", bounds.lowest, bounds.highest));
  }
  return *number;
}

double Setting::positive(std::optional<double> if_absent) const {
  if (!given() && if_absent) return *if_absent;
  const double number = value.is_number() ? value.get<double>() : 0;
  if (number < FLT_MIN || number > FLT_MAX) refuse("a positive number that fits float32");
  return number;
}

bool Setting::flag(bool if_absent) const {
  if (given() && !value.is_boolean()) refuse("true or false");
  return given() ? value.get<bool>() : if_absent;
}

void Setting::refuse(std::string_view expected) const {
  constexpr std::size_t kMaxShown = 200;
  const std::string shown = given() ? written.dump().substr(0, kMaxShown) : "missing";
  throw ConfigError(fmt::format("{} is {}, but must be {}", key, shown, expected));
}

Setting Keys::operator()(std::initializer_list<Spelling> spellings) const {
  Setting found{spellings.begin()->key, {}, {}};
  for (const Spelling& spelling : spellings) {
    for (const Json* place : places_) {
      const Json& written = member(*place, spelling.key);
      if (written.is_null()) continue;
      Setting next{spelling.key, written, spelling.convert != nullptr ? spelling.convert(written) : written};
      if (!found.given()) {
        found = std::move(next);
      } else if (found.value != next.value) {
        throw ConfigError(fmt::format("{} is {} in one place and {} is {} in another; remove the wrong one", found.key,
                                      found.written.dump(), next.key, written.dump()));
      }
    }
  }
  return found;
}

}  // namespace dspark::checkpoint
