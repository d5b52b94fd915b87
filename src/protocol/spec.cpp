#include "dspark/spec.hpp"

#include <fmt/format.h>
#include <sodium/utils.h>

#include <limits>

#include "base/setting_error.hpp"
#include "base/text.hpp"
#include "protocol/row_format.hpp"

namespace dspark {
namespace {

constexpr std::size_t kMaxTaps = 64;

void require_within(const char* setting, std::size_t value, std::size_t lowest, std::size_t highest) {
  if (value >= lowest && value <= highest) return;
  throw SettingError({setting}, fmt::format("{} is {}; give a value from {} to {}", setting, value, lowest, highest));
}

}  // namespace

void Geometry::validate() const {
  require_within("hidden", hidden, 1, 1 << 20);
  if ((taps.empty() && !reads_tokens) || taps.size() > kMaxTaps) {
    throw SettingError({"taps"}, fmt::format("there are {} taps; give 1 to {}, or none for a drafter that reads tokens",
                                             taps.size(), kMaxTaps));
  }
  require_within("window", window, 1, std::numeric_limits<std::uint16_t>::max());
  require_within("num_spec", num_spec, 1, std::numeric_limits<std::uint8_t>::max());
  require_within("vocab_size", vocab_size, 1, std::numeric_limits<std::int32_t>::max());
  require_within("noise_token", noise_token, 0, vocab_size - 1);
  require_within("max_slots", max_slots, 1, kMaxExtendedSlots);
  if (max_rows == 0) throw SettingError({"max_rows"}, "max_rows is 0; give at least 1");
  if (const std::size_t step_bytes = max_rows * RowFormat::of(*this).row_bytes();
      step_bytes > protocol::kMaxStepBytes) {
    throw SettingError({"max_rows"}, fmt::format("a step of {} rows takes {}, over the limit of {}; lower max_rows",
                                                 max_rows, mib_text(step_bytes), mib_text(protocol::kMaxStepBytes)));
  }
}

Identity parse_identity(std::string_view hex) {
  Identity identity{};
  if (hex.size() != 2 * identity.size() ||
      sodium_hex2bin(identity.data(), identity.size(), hex.data(), hex.size(), nullptr, nullptr, nullptr) != 0) {
    throw ConfigError(fmt::format("'{}' is not an identity; give 64 hex digits", printable(hex)));
  }
  return identity;
}

std::string to_hex(const Identity& identity) {
  std::string hex;
  for (const std::uint8_t byte : identity) hex += fmt::format("{:02x}", byte);
  return hex;
}

}  // namespace dspark
