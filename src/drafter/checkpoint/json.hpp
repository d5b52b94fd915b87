#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace dspark::checkpoint {

using Json = nlohmann::json;

/// The safetensors format's own limit on a header. The index of the largest target takes a few tens of MB.
inline constexpr std::size_t kMaxJsonBytes = 100'000'000;

/// Python writes NaN and Infinity, which are not JSON. They become strings, which no reader takes for a number.
/// Throws ConfigError, naming `what`, unless the text is an object that is small and shallow enough to copy and print.
Json parse_object(std::string_view text, std::string_view what);

/// Null if `object` is no object or lacks the key.
const Json& member(const Json& object, const char* key);
/// Empty if the value is no string.
std::string text_of(const Json& value);

}  // namespace dspark::checkpoint
