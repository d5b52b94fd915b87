#include "drafter/checkpoint/json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "dspark/error.hpp"

namespace dspark::checkpoint {
namespace {

constexpr int kMaxDepth = 128;
/// Parsed, a value of 3 bytes can take 100. The index of the largest target has a few hundred thousand.
constexpr int kMaxValues = 2'000'000;

/// The length of the string that `text` starts with, quotes included.
std::size_t string_bytes(std::string_view text) {
  std::size_t at = 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

/// Quotes the NaN and Infinity that Python writes, and checks the bounds before anything is built.
std::string to_strict_json(std::string_view text, std::string_view what) {
  constexpr std::array<std::string_view, 3> kNotNumbers = {"NaN", "Infinity", "-Infinity"};
  std::string strict;
  for (int depth = 0, values = 0; !text.empty();) {
    const char next = text.front();
    const auto* word = std::ranges::find_if(kNotNumbers, [&](std::string_view each) { return text.starts_with(each); });
    const bool is_word = word != kNotNumbers.end();
    const std::string_view token = is_word ? *word : text.substr(0, next == '"' ? string_bytes(text) : 1);
    is_word ? strict += fmt::format("\"{}\"", token) : strict += token;
    text.remove_prefix(token.size());

    const bool opens = next == '[' || next == '{';
    if (next == ']' || next == '}') --depth;
    if (opens && ++depth > kMaxDepth) {
      throw ConfigError(fmt::format("{} is nested deeper than {} levels", what, kMaxDepth));
    }
    if ((opens || next == ',') && ++values > kMaxValues) {
      throw ConfigError(fmt::format("{} holds over {} values; fetch it again", what, kMaxValues));
    }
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
    throw ConfigError(fmt::format("{} holds a number that is too large for a double; remove it", what));
  }
}

const Json& member(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string text_of(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

}  // namespace dspark::checkpoint
