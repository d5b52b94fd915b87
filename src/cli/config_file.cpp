#include "cli/config_file.hpp"

#include <algorithm>
#include <fstream>

namespace dspark::cli {
namespace {

constexpr std::size_t kMaxFileBytes = 1 << 20;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxFileBytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    throw ConfigError(fmt::format("cannot read {}: {}; check --config", path, errno_text()));
  }
  text.resize(static_cast<std::size_t>(file.gcount()));
  return text;
}

std::string_view checked_text(std::string_view text, const std::string& path) {
  if (text.size() > kMaxFileBytes) throw ConfigError(path + " is over 1 MiB, so it is no config file; check --config");
  if (text.find('\0') != std::string::npos) throw ConfigError(path + " is not UTF-8 text; save it as that");
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  if (trimmed(text).empty()) throw ConfigError(path + " is empty; write the settings, or leave out --config");
  return text;
}

bool is_comment_or_empty(std::string_view text) { return text.empty() || text[0] == '#' || text[0] == ';'; }

/// Takes one value off the front of `rest`. A bare one ends at a comment or at one of `ends`.
std::string take_value(std::string_view& rest, std::string_view ends) {
  if (rest.starts_with('"') || rest.starts_with('\'')) {
    const std::size_t close = rest.find(rest[0], 1);
    if (close == std::string_view::npos) throw ConfigError("a quote is not closed; close it on the same line");
    return std::string(std::exchange(rest, trimmed(rest.substr(close + 1))).substr(1, close - 1));
  }
  std::size_t end = 0;
  while (end < rest.size() && ends.find(rest[end]) == std::string_view::npos &&
         !((end == 0 || trimmed(rest.substr(end - 1, 1)).empty()) && is_comment_or_empty(rest.substr(end)))) {
    ++end;
  }
  return std::string(trimmed(std::exchange(rest, rest.substr(end)).substr(0, end)));
}

/// A list in brackets becomes its items between commas, as on the command line.
std::string parse_value(std::string_view text) {
  std::string_view rest = text;
  // An IPv6 address starts with a bracket too.
  const std::size_t first_close = text.find(']');
  const bool is_list =
      text.starts_with('[') && (first_close == std::string_view::npos || text.substr(first_close + 1, 1) != ":" ||
                                text.find('[', 1) < first_close);
  std::string value = is_list ? "" : take_value(rest, "");
  while (is_list && !rest.starts_with(']')) {
    if (!rest.starts_with('[') && !rest.starts_with(',')) throw ConfigError("a list is not closed; end it with ]");
    rest = trimmed(rest.substr(1));
    if (!rest.starts_with(']')) value += (value.empty() ? "" : ",") + take_value(rest, ",]");
  }
  if (!is_comment_or_empty(is_list ? trimmed(rest.substr(1)) : rest)) {
    throw ConfigError("text follows the value; put it in the quotes, or behind a #");
  }
  return value;
}

const Flag& find_flag(const FlagSets& flags, std::string_view key) {
  for (const Flags* set : flags) {
    if (const Flag* flag = set->find(flag_for(key.substr(key.starts_with("--") ? 2 : 0)))) return *flag;
  }
  throw ConfigError(fmt::format("unknown key '{}'; the keys are the flags that --help lists", printable(key)));
}

void apply_line(std::string_view line, const FlagSets& flags, const std::set<const Flag*>& given,
                std::set<const Flag*>& seen) {
  const auto [key, text] = split_once(line, '=');
  if (key.size() == line.size()) throw ConfigError(fmt::format("'{}' has no =; write key = value", printable(line)));
  const Flag& flag = find_flag(flags, trimmed(key));
  if (!seen.insert(&flag).second && flag.kind != Flag::Kind::repeatable) {
    throw ConfigError(fmt::format("{} is set twice; keep one", trimmed(key)));
  }
  if (is_comment_or_empty(trimmed(text))) {
    throw ConfigError(fmt::format("{} has no value; give one, or remove the line", trimmed(key)));
  }
  const std::string value = parse_value(trimmed(text));
  try {
    if (!given.contains(&flag)) flag.set(value);
  } catch (const ConfigError& error) {
    throw ConfigError(fmt::format("{} is '{}': {}", trimmed(key), printable(value), error.what()));
  }
}

}  // namespace

void apply_config_file(const std::string& path, const FlagSets& flags, const std::set<const Flag*>& given) {
  apply_config_text(read_text(path), path, flags, given);
}

void apply_config_text(std::string_view contents, const std::string& path, const FlagSets& flags,
                       const std::set<const Flag*>& given) {
  std::set<const Flag*> seen;
  std::string_view rest = checked_text(contents, path);
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : rest.empty() ? 0 : 1);
    try {
      if (!is_comment_or_empty(trimmed(line))) apply_line(trimmed(line), flags, given, seen);
    } catch (const ConfigError& error) {
      throw ConfigError(fmt::format("{}:{}: {}", path, number, error.what()));
    }
  }
}

}  // namespace dspark::cli
