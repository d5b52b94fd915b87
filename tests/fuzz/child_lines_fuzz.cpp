// Whatever a child drafter writes, the worker refuses the line with a reason, or reads a report that it could have
// written itself.
#include <stdexcept>

#include "drafter/child/lines.hpp"
#include "fuzz.hpp"
#include "protocol/spec_json.hpp"

using namespace dspark;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  child::Report report;
  try {
    report = child::parse_report({reinterpret_cast<const char*>(data), std::min(size, child::kMaxLineBytes)});
  } catch (const std::runtime_error& refusal) {
    REQUIRE(*refusal.what() != '\0');
    return 0;
  }
  const Geometry& geometry = report.offer.spec.geometry;
  REQUIRE(geometry.max_slots >= 1 && geometry.max_slots <= kMaxExtendedSlots && geometry.window >= 1 &&
          geometry.num_spec >= 1);
  // In floating point, where a product that wrapped would show: a STEP's length has 32 bits.
  REQUIRE(2.0 * geometry.hidden * static_cast<double>(geometry.taps.size()) * geometry.max_rows < 0x1p32);

  const std::string line = child::to_line(report);
  REQUIRE(line.size() <= child::kMaxLineBytes && line.find('\n') == line.size() - 1);
  const child::Report again = child::parse_report(line);
  REQUIRE(again.event == report.event && again.generation == report.generation && again.kind == report.kind);
  REQUIRE(protocol::spec_to_json(again.offer.spec) == protocol::spec_to_json(report.offer.spec));
  REQUIRE(again.message == report.message || report.message.size() > child::kMaxLineBytes / 8);
  return 0;
}
