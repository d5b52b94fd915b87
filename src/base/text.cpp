#include "base/text.hpp"

#include <fmt/format.h>

#include <system_error>

namespace dspark {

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

std::string errno_text(int code) { return std::generic_category().message(code); }

std::string mib_text(std::size_t bytes) { return fmt::format("{:.1f} MiB", static_cast<double>(bytes) / (1 << 20)); }

}  // namespace dspark
