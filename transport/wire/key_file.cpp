#include "transport/wire/key_file.hpp"

#include <fmt/format.h>
#include <sodium/utils.h>

#include <fstream>

#include "base/setting_error.hpp"
#include "base/text.hpp"

namespace dspark::transport {
namespace {

constexpr std::size_t kFewestDigits = 64;
constexpr std::size_t kMaxFileBytes = 4096;
constexpr const char* kFix = "make one with `openssl rand -hex 32`";

Secret parse_secret(std::string_view line, std::size_t number) {
  if (line.size() < kFewestDigits) {
    throw ConfigError(fmt::format("line {} is too short for a key of {} hex digits; {}", number, kFewestDigits, kFix));
  }
  Secret secret(line.size() / 2);
  if (sodium_hex2bin(secret.data(), secret.size(), line.data(), line.size(), nullptr, nullptr, nullptr) != 0) {
    throw ConfigError(fmt::format("line {} is not pairs of hex digits; {}", number, kFix));
  }
  return secret;
}

}  // namespace

std::vector<Secret> parse_key_file(std::string_view text) {
  if (text.size() > kMaxFileBytes) throw ConfigError(fmt::format("it has over {} bytes; {}", kMaxFileBytes, kFix));
  std::vector<Secret> secrets;
  for (std::size_t number = 1; !text.empty(); ++number) {
    const auto [line, rest] = split_once(text, '\n');
    if (!trimmed(line).empty()) secrets.push_back(parse_secret(trimmed(line), number));
    text = rest;
  }
  if (secrets.empty() || secrets.size() > 2) {
    throw ConfigError(fmt::format("it has {} keys; give one, or two while they are rotated", secrets.size()));
  }
  return secrets;
}

std::vector<Secret> read_key_file(const std::string& path) try {
  std::string text(kMaxFileBytes + 1, '\0');
  std::ifstream file(path);
  file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) throw ConfigError("cannot read it: " + errno_text());
  text.resize(static_cast<std::size_t>(file.gcount()));
  return parse_key_file(text);
} catch (const ConfigError& error) {
  // Someone may have given the key itself in place of its file.
  const bool may_be_key = path.size() >= kFewestDigits / 2 && path.find_first_of("/.") == std::string::npos;
  throw SettingError({"key_file"}, fmt::format("the key file {}: {}", may_be_key ? "(not shown)" : path, error.what()));
}

}  // namespace dspark::transport
