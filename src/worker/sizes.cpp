#include "worker/sizes.hpp"

#include "protocol/step.hpp"

namespace dspark::worker {

Sizes::Sizes(const Spec& drafters, std::size_t max_engines) : offered(drafters) {
  // Where prompts of 2,048 rows get answers of 256 tokens, a slot brings 36 rows a step on average, but in bursts.
  constexpr std::size_t kRowsPerSlot = 128;
  constexpr std::size_t kMostBytesForPrompts = std::size_t{64} << 20;
  Geometry& geometry = offered.geometry;
  const std::size_t row_bytes = RowFormat::of(geometry).row_bytes();
  const std::size_t smallest_row_bytes =
      std::min(row_bytes, RowFormat::of(geometry, RowFormat::States::projection).row_bytes());
  // A client may leave room for more entries than this worker has slots.
  const std::size_t prefix_bytes = protocol::max_step_prefix_bytes(kMaxExtendedSlots);

  // A request holds one engine's share of a batch, and the prompts of its share of the slots.
  const std::size_t batch_bytes = std::max<std::size_t>(geometry.max_rows / max_engines, 1) * row_bytes;
  const std::size_t prompts_bytes = kRowsPerSlot * geometry.max_slots / max_engines * smallest_row_bytes;
  const std::size_t request_bytes = std::max<std::size_t>(
      {protocol::kUsualRequestBytes, prefix_bytes + batch_bytes, std::min(prompts_bytes, kMostBytesForPrompts)});
  limits = {static_cast<std::uint32_t>(request_bytes), protocol::reply_limit_bytes(geometry)};
  staging_bytes = geometry.max_rows * row_bytes;
  // No more than every slot's window can wait.
  backlog_bytes = std::min(std::min(request_bytes, kMostBytesForPrompts) * (1 + max_engines / 4),
                           std::size_t{geometry.max_slots} * geometry.window * row_bytes);
  geometry.max_rows =
      static_cast<std::uint32_t>(std::min<std::size_t>(geometry.max_rows, (request_bytes - prefix_bytes) / row_bytes));
}

}  // namespace dspark::worker
