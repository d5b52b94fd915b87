// A key file and a list of endpoints are refused, or give what their readers may rely on.
#include <cstdint>

#include "dspark/error.hpp"
#include "fuzz.hpp"
#include "transport/wire/endpoint.hpp"
#include "transport/wire/key_file.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  try {
    const auto secrets = dspark::transport::parse_key_file(text);
    REQUIRE(secrets.size() == 1 || secrets.size() == 2);
    for (const auto& secret : secrets) REQUIRE(secret.size() >= 32 && 2 * secret.size() <= size);
  } catch (const dspark::ConfigError& refusal) {
    REQUIRE(*refusal.what() != '\0');
  }
  try {
    // That option would ask the resolver.
    if (text.find("bind") != std::string_view::npos) return 0;
    for (const std::string& endpoint : dspark::transport::split_endpoints(text)) {
      REQUIRE(!endpoint.empty() && endpoint.find(',') == std::string::npos);
    }
  } catch (const dspark::ConfigError& refusal) {
    REQUIRE(*refusal.what() != '\0');
  }
  return 0;
}
