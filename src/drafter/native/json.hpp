#pragma once

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <string_view>

#include "dspark/error.hpp"

namespace dspark::native {

using Json = nlohmann::json;

/// A drafter's largest JSON, the header of its weights, takes about 8 KB.
inline constexpr std::size_t kMaxJsonBytes = 1U << 20;

/// Throws ConfigError, naming `what`, unless the text is a JSON object that is shallow enough to copy and print.
inline Json parse_object(std::string_view text, std::string_view what) {
  constexpr int kMaxDepth = 32;
  if (text.size() > kMaxJsonBytes) {
    throw ConfigError(fmt::format("{} has {} bytes, over the limit of {}", what, text.size(), kMaxJsonBytes));
  }
  const auto limit_depth = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kMaxDepth) throw ConfigError(fmt::format("{} is nested deeper than {} levels", what, kMaxDepth));
    return true;
  };
  Json parsed = Json::parse(text, limit_depth, /*allow_exceptions=*/false);
  if (parsed.is_discarded()) throw ConfigError(fmt::format("{} is cut off or damaged: not JSON; fetch it again", what));
  if (!parsed.is_object()) throw ConfigError(fmt::format("{} must hold a JSON object", what));
  return parsed;
}

/// Null if `object` is no object or lacks the key.
inline const Json& member(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

}  // namespace dspark::native
