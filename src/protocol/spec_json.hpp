// A spec as JSON: in the worker's ready line, in the child protocol, and between C++ and Python.
#pragma once

#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "protocol/hello.hpp"

namespace dspark::protocol {

nlohmann::json spec_to_json(const Spec& spec);

/// Ignores keys that it does not know. Throws ConfigError if the geometry is not valid, and std::runtime_error or
/// nlohmann::json::exception if a field is missing or of the wrong type.
Spec spec_from_json(const nlohmann::json& object);

/// From one flat object with some of the fields.
PartialSpec partial_spec_from_json(const nlohmann::json& object);

/// An object with `spec` and the fields beside it. They throw as those of a spec do.
nlohmann::json offer_to_json(const Offer& offer);
Offer offer_from_json(const nlohmann::json& object);

/// The library's own conversion would wrap or round a number that does not fit.
template <typename T>
T whole_from_json(const nlohmann::json& value) {
  const bool fits = value.is_number_unsigned()
                        ? std::in_range<T>(value.get<std::uint64_t>())
                        : value.is_number_integer() && std::in_range<T>(value.get<std::int64_t>());
  if (!fits) throw std::runtime_error("a number is not a whole one in range");
  return value.get<T>();
}

}  // namespace dspark::protocol
