// Whatever a worker answers, the client refuses it or hands the engine values that are safe to use.
//
// The input is a byte of options, a 4-byte entry (flags, n_out, anchor position, mask) for each request, and the reply.
#include <zlib.h>

#include <cmath>
#include <numeric>

#include "fuzz.hpp"
#include "protocol/hello.hpp"
#include "protocol/step_reply.hpp"

using namespace dspark;
using namespace dspark::protocol;

namespace {

enum Option : std::uint8_t { kCountBits = 3, kAskMargins = 4, kAskSampled = 8, kMendChecksum = 16 };

StepRequest take_request(fuzz::Input& input, std::uint8_t options, const Geometry& geometry) {
  StepRequest step{};
  step.head.entry_count = static_cast<std::uint16_t>(1 + (options & kCountBits) % geometry.max_slots);
  step.head.flags = (options & kAskSampled) != 0 ? kSampled : (options & kAskMargins) != 0 ? kMargins : 0;
  for (std::size_t i = 0; i < step.size(); ++i) {
    const auto [flags, n_out, anchor_pos, mask] = input.take<std::array<std::uint8_t, 4>>();
    step.entries[i] = {.flags = flags, .n_out = step.sampled() ? std::uint8_t{0} : n_out, .anchor_pos = anchor_pos};
    step.records[i].mask = mask & 1U;
  }
  return step;
}

void check_distribution(std::int32_t token, std::span<const std::int32_t> support, std::span<const float> q) {
  REQUIRE(std::adjacent_find(support.begin(), support.end(), std::greater_equal{}) == support.end());
  REQUIRE(*std::min_element(q.begin(), q.end()) >= 0 && std::accumulate(q.begin(), q.end(), 0.0) == 1);
  const auto place = std::find(support.begin(), support.end(), token);
  REQUIRE(place != support.end() && q[place - support.begin()] > 0);
}

void check_entry(const StepRequest& request, const Geometry& geometry, StepReply& reply, std::size_t i) {
  const Results drafts = reply.drafts_of(i);
  const auto in_vocabulary = [&](std::int32_t id) { return id >= 0 && std::cmp_less(id, geometry.vocab_size); };
  const std::size_t wanted =
      is_usable(reply.entries[i].status) ? request.entries[i].drafts_wanted(geometry.num_spec) : 0;
  REQUIRE(reply.entries[i].window_rows <= geometry.window);
  REQUIRE(std::all_of(drafts.support.begin(), drafts.support.end(), in_vocabulary));
  for (std::size_t j = 0; j < geometry.num_spec; ++j) {
    REQUIRE(in_vocabulary(drafts.ids[j]) && drafts.confidences[j] >= 0 && drafts.confidences[j] <= 1);
    REQUIRE(std::isfinite(drafts.margins[j]) && drafts.margins[j] >= 0);
    REQUIRE(j < wanted || (drafts.ids[j] == 0 && drafts.confidences[j] == 0 && drafts.margins[j] == 0));
    if (j >= wanted || !request.sampled() || request.records[i].mask == 0) continue;
    check_distribution(drafts.ids[j], drafts.support.subspan(j * kSupportSize, kSupportSize),
                       drafts.q.subspan(j * kSupportSize, kSupportSize));
  }
}

void check_as_hello_reply(Bytes body, const Geometry& geometry) {
  if (body.size() != sizeof(HelloReply)) return;
  const auto reply = load<HelloReply>(body);
  if (!describe_mismatch(reply, Spec{geometry}, Mode::sampled).empty()) return;
  REQUIRE(reply.window == geometry.window && reply.num_spec == geometry.num_spec && reply.identity == Identity{});
  REQUIRE(reply.max_slots >= geometry.max_slots && reply.max_rows >= geometry.max_rows);
  REQUIRE((reply.capabilities & kCanSample) != 0);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const Geometry geometry = fuzz::tiny_geometry();
  fuzz::Input input(data, size);
  const auto options = input.take<std::uint8_t>();
  const StepRequest request = take_request(input, options, geometry);
  const Bytes given = input.take_rest();
  std::vector<std::byte> body(given.begin(), given.end());
  if ((options & kMendChecksum) != 0 && body.size() >= 4) {
    // No mutation would get past it otherwise.
    const auto checksum = ::crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size() - 4);
    store(body, body.size() - 4, static_cast<std::uint32_t>(checksum));
  }
  check_as_hello_reply(body, geometry);

  StepReply reply(geometry);
  if (!parse_step_reply(body, request, geometry, reply).empty()) return 0;
  for (std::size_t i = 0; i < request.size(); ++i) check_entry(request, geometry, reply, i);
  std::vector<std::byte> written(body.size());
  REQUIRE(write_step_reply(reply, written) == body.size() && written == body);
  return 0;
}
