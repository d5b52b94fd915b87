#include "drafter/checkpoint/json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "dspark/error.hpp"

namespace dspark::checkpoint {
namespace {

constexpr int kMaxDepth = 128;
constexpr std::size_t kEscapeBytes = 6;
constexpr unsigned kHighSurrogate = 0xD800, kLowSurrogate = 0xDC00;
/// A whole number of more digits is beyond a double.
constexpr std::size_t kMaxDigits = 308;

bool starts_with_surrogate(std::string_view text, unsigned half) {
  unsigned code = 0;
  if (text.size() < kEscapeBytes || !text.starts_with("\\u")) return false;
  std::from_chars(text.data() + 2, text.data() + kEscapeBytes, code, 16);
  return (code & 0xFC00U) == half;
}

/// Copies the string that `text` starts with, and gives its length. A lone surrogate becomes U+FFFD.
std::size_t copy_string(std::string_view text, std::string& to) {
  to += '"';
  for (std::size_t at = 1; at < text.size();) {
    const std::string_view rest = text.substr(at);
    const bool high = starts_with_surrogate(rest, kHighSurrogate);
    const bool pair = high && starts_with_surrogate(rest.substr(kEscapeBytes), kLowSurrogate);
    const bool lone = !pair && (high || starts_with_surrogate(rest, kLowSurrogate));
    const std::size_t length = pair ? 2 * kEscapeBytes : lone ? kEscapeBytes : rest.front() == '\\' ? 2 : 1;
    to += lone ? "\\ufffd" : rest.substr(0, length);
    at += length;
    if (rest.front() == '"') return at;
  }
  return text.size();
}

/// The length of a number at the start of `text` that Python can write and JSON's parsers refuse, or else 0.
std::size_t unreadable_number(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  const std::size_t length = std::min(text.find_first_not_of("-0123456789"), text.size());
  return length > kMaxDigits ? length : 0;
}

/// Keeps every line where it is.
std::string to_strict_json(std::string_view text, std::string_view what) {
  std::string strict;
  for (int depth = 0; !text.empty();) {
    const char next = text.front();
    std::size_t length = next == '"' ? copy_string(text, strict) : unreadable_number(text);
    if (length == 0) {
      strict += next;
      length = 1;
    } else if (next != '"') {
      strict += fmt::format("\"{}\"", text.substr(0, length));
    }
    if (next == ']' || next == '}') --depth;
    if ((next == '[' || next == '{') && ++depth > kMaxDepth) {
      throw ConfigError(fmt::format("{} is nested deeper than {} levels", what, kMaxDepth));
    }
    text.remove_prefix(length);
  }
  return strict;
}

}  // namespace

Json parse_object(std::string_view text, std::string_view what) {
  const std::string strict = to_strict_json(text, what);
  try {
    Json parsed = Json::parse(strict);
    if (!parsed.is_object()) throw ConfigError(fmt::format("{} must hold a JSON object", what));
    return parsed;
  } catch (const Json::parse_error& error) {
    if (error.byte > strict.size()) throw ConfigError(fmt::format("{} is cut off; fetch it again", what));
    const auto line = 1 + std::ranges::count(std::string_view(strict).substr(0, error.byte - 1), '\n');
    throw ConfigError(fmt::format("{} is not valid JSON; correct line {}, or the end of the line before", what, line));
  } catch (const Json::out_of_range&) {
    throw ConfigError(fmt::format("{} holds a number that is too large", what));
  }
}

const Json& member(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

}  // namespace dspark::checkpoint
