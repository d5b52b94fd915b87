// Whatever a file claims, the parser refuses it or gives a request whose every round a replay can index.
#include "dspark/error.hpp"
#include "fuzz.hpp"
#include "tools/recording.hpp"

namespace {

void check(dspark::Bytes file) {
  const auto request =
      dspark::tools::parse_recorded_request(file.size(), [&](std::uint64_t offset, dspark::MutableBytes to) {
        REQUIRE(offset <= file.size() && to.size() <= file.size() - offset);
        dspark::copy_bytes(file.subspan(offset, to.size()), to);
      });
  REQUIRE(request.rows.begin >= 0 && request.rows.end + 1 == std::ssize(request.tokens));
  // In floating point, where a product that wraps would show.
  const double row_bytes = 2 * static_cast<double>(request.hidden) * static_cast<double>(request.taps.size());
  REQUIRE(static_cast<double>(request.rows_offset) + request.rows.size() * row_bytes <=
          static_cast<double>(file.size()));
  REQUIRE(!request.rounds.empty());
  std::int64_t last_pos = request.rows.begin;
  for (const auto& [anchor_pos, verified, accepted] : request.rounds) {
    REQUIRE(anchor_pos > last_pos && accepted >= 0 && accepted <= verified && verified <= UINT8_MAX);
    last_pos = std::int64_t{anchor_pos} + accepted;
  }
  REQUIRE(last_pos < request.rows.end);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    check(std::as_bytes(std::span(data, size)));
  } catch (const dspark::ConfigError& refusal) {
    REQUIRE(*refusal.what() != '\0');
  }
  return 0;
}
