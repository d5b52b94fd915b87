#pragma once

#include <bitset>

#include "engine/pass.hpp"
#include "engine/row_cache.hpp"

namespace dspark::engine {

/// Keeps the requests' windows in the client's slots, and as whole as the row cache allows.
class Windows {
 public:
  Windows(Client& client, const EngineOptions& options);

  /// Divides the memory for the client's row format, and starts without rows. It must come before any step.
  void start_over(const Spec& spec);
  /// KV places may have been written without the row cache's knowing.
  void forget_cached_rows();

  void add_request(std::uint32_t request, const NewRequest& added);
  void remove_request(std::uint32_t request);
  void set_kv_blocks(std::uint32_t request, std::span<const std::int64_t> kv_blocks);
  void copy_kv_block(std::int64_t from, std::int64_t to);
  void store(const TargetStep& step);
  LostRows take_lost_rows();

  /// The request's slot, if its window ends where this pass does.
  [[nodiscard]] std::optional<std::uint32_t> slot_after(const Pass& pass) const;
  /// A slot whose round is in flight takes no rows, and goes to no other request.
  void begin_flight(std::uint32_t slot) { in_flight_.set(slot); }
  void end_flights() { in_flight_.reset(); }

  /// Empty unless the row cache has it.
  Bytes cached_row(std::uint32_t request, std::int64_t position);
  [[nodiscard]] const RowFormat& format() const { return format_; }
  [[nodiscard]] const MemoryShares& shares() const { return shares_; }

 private:
  struct Request {
    std::optional<std::uint32_t> slot;
    std::int64_t prefill_tokens = 0;
    /// Earlier rows will have left the window before the first draft.
    std::int64_t first_needed = 0;
    /// Where the rows in its slot end; 0 if there are none.
    std::int64_t held_end = 0;
    /// The positions whose KV places are known, at most a window of them.
    Range placed;
  };

  std::int64_t& place_of(std::uint32_t request, std::int64_t position);
  void pack(const TargetStep& step, const Pass& pass, Range positions, MutableBytes to) const;
  bool cache_rows(const TargetStep& step, const Pass& pass);
  void append_rows(const TargetStep& step, const Pass& pass);
  void fill_gap(std::uint32_t index, std::uint32_t slot, Range gap);
  std::optional<std::uint32_t> take_slot();
  void keep_rings_ahead_of(std::uint32_t slot_count);
  void release_slot(Request& request);

  Client* client_;
  EngineOptions options_;
  std::size_t budget_bytes_;
  std::int64_t window_ = 0;
  std::int64_t max_position_ = 0;
  RowFormat format_;
  MemoryShares shares_;
  std::vector<Request> requests_;
  /// A ring of `window_` places for each request.
  std::vector<std::int64_t> places_;
  std::bitset<kMaxExtendedSlots> taken_;
  std::bitset<kMaxExtendedSlots> in_flight_;
  std::optional<RowCache> cache_;
  bool has_lost_all_ = false;
};

}  // namespace dspark::engine
