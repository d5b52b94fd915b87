#include "dspark/status.hpp"

#include <array>

namespace dspark {

std::string_view to_string(FrameStatus status) {
  static constexpr std::array<std::string_view, 10> kNames = {
      "ok",        "bad_version", "identity_mismatch", "config_mismatch", "no_session",
      "stale_seq", "malformed",   "capacity",          "internal",        "unsupported_op"};
  const auto index = static_cast<std::size_t>(status);
  return index < kNames.size() ? kNames[index] : "unknown";
}

std::string_view to_string(EntryStatus status) {
  static constexpr std::array<std::string_view, 6> kNames = {"ok",        "partial_window", "stale_generation",
                                                             "bad_entry", "internal",       "deferred"};
  const auto index = static_cast<std::size_t>(status);
  return index < kNames.size() ? kNames[index] : "unknown";
}

}  // namespace dspark
