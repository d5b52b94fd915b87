#include "base/text.hpp"

#include <fmt/format.h>

#include <locale>
#include <system_error>

namespace dspark {
namespace {

/// The length of the UTF-8 character that `text` starts with. 0 for a control character, or if there is none.
std::size_t visible_character_bytes(std::string_view text) {
  const auto& utf8 = std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic());
  const auto* const begin = reinterpret_cast<const char8_t*>(text.data());
  const char8_t* end = begin;
  std::mbstate_t state{};
  char32_t code = 0;
  char32_t* decoded = nullptr;
  utf8.in(state, begin, begin + text.size(), end, &code, &code + 1, decoded);
  const auto within = [code](char32_t first, char32_t last) { return code >= first && code <= last; };
  // The control characters, then the line separators and the overrides of the writing direction.
  if (code < ' ' || within(0x7F, 0x9F) || within(0x2028, 0x202E) || within(0x2066, 0x2069)) return 0;
  return static_cast<std::size_t>(end - begin);
}

}  // namespace

std::string printable(std::string_view untrusted, std::string_view also_escaped) {
  std::string text;
  for (const char each : untrusted) {
    if (each >= ' ' && each <= '~' && also_escaped.find(each) == std::string_view::npos) {
      text += each;
    } else {
      text += fmt::format("\\x{:02x}", static_cast<unsigned char>(each));
    }
  }
  return text;
}

std::string terminal_safe(std::string_view text, std::string_view indent) {
  std::string safe;
  while (!text.empty()) {
    const std::size_t kept_bytes = text[0] == '\n' || text[0] == '\t' ? 1 : visible_character_bytes(text);
    const std::string_view character = text.substr(0, std::max<std::size_t>(kept_bytes, 1));
    safe += kept_bytes > 0 ? std::string(character) : printable(character);
    if (character == "\n") safe += indent;
    text.remove_prefix(character.size());
  }
  return safe;
}

std::string errno_text(int code) { return std::generic_category().message(code); }

std::string mib_text(std::size_t bytes) { return fmt::format("{:.1f} MiB", static_cast<double>(bytes) / (1 << 20)); }

}  // namespace dspark
