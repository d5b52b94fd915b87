#pragma once

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace dspark {

/// Untrusted bytes as one line of plain ASCII. Other bytes become \xNN, and so do those in `also_escaped`.
std::string printable(std::string_view untrusted, std::string_view also_escaped = "");

/// What the log and the program's output go through. UTF-8 text, tabs and line feeds stay. Whatever else could steer a
/// terminal or reorder a line becomes \xNN. Each line but the first gets `indent`.
std::string terminal_safe(std::string_view text, std::string_view indent = "");

std::string errno_text(int code = errno);

/// For messages: "64.1 MiB".
std::string mib_text(std::size_t bytes);

/// The whole of `text` as a decimal number that fits T.
template <typename T>
std::optional<T> parse_number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

/// Without the white space at either end.
constexpr std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

/// The text before and after the first `separator`. Without one, all of it comes before.
constexpr std::pair<std::string_view, std::string_view> split_once(std::string_view text, char separator) {
  const std::size_t at = text.find(separator);
  return {text.substr(0, at), at == std::string_view::npos ? std::string_view{} : text.substr(at + 1)};
}

}  // namespace dspark
