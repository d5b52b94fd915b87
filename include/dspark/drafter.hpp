// The interface between the worker and a model. The worker owns generations and ranges, and keeps no rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "dspark/arena.hpp"
#include "dspark/row_format.hpp"

namespace dspark {

/// The positions from `begin` up to, but without, `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] constexpr bool empty() const { return begin == end; }
  [[nodiscard]] constexpr std::uint32_t size() const { return static_cast<std::uint32_t>(end - begin); }

  bool operator==(const Range&) const = default;
};

/// One request's part of a step.
struct Entry {
  /// The positions that are valid once the new rows are stored: at most a window, perhaps none, ending at the
  /// anchor. Whatever else the drafter holds for the slot is stale, so a rollback needs no call of its own.
  Range range;
  /// The position of the first new row. The new rows run up to the anchor.
  std::int64_t first_pos = 0;
  std::int64_t anchor_pos = 0;
  /// Seeds `sample()` for this request.
  std::uint64_t sampling_key = 0;
  std::uint32_t slot = 0;
  /// The new rows are rows `first_row` to `first_row + row_count - 1` of `Batch::rows`.
  std::uint32_t first_row = 0;
  std::uint32_t row_count = 0;
  /// How many drafts to write; 0 to store the rows only.
  std::uint32_t wanted = 0;
  std::int32_t anchor_token = 0;
  /// 1 to draw the drafts and write their distributions, 0 to take the best token.
  std::uint32_t sample = 0;
  /// Seeds `sample()` too. Entries of different engines may have different ones.
  std::uint64_t step_id = 0;
};

/// Where a step's results go. Each array has `num_spec` positions for each entry of the batch and starts as zeros.
struct Results {
  std::span<std::int32_t> ids;
  std::span<float> confidences;
  /// Best logit minus second best; read only if `Batch::want_margins`.
  std::span<float> margins;
  /// `kSupportSize` values per position, read only for entries with `sample`. Empty in a greedy session.
  std::span<std::int32_t> support;
  std::span<float> q;
  /// One per entry. Setting it fails that entry alone, and the worker then resets its slot.
  std::span<std::uint8_t> failed;
};

struct Batch {
  /// The first entry's.
  std::uint64_t step_id = 0;
  bool want_margins = false;
  std::span<const Entry> entries;
  /// They lie in the arena, with no promise of alignment. Valid until `step` returns.
  std::span<const std::byte> rows;
  Results results;
  RowFormat format = {};

  [[nodiscard]] std::uint64_t step_id_of(std::size_t entry) const { return entries[entry].step_id; }
};

/// A model's first step, which shrinks a row x to one vector: y = matrix · x, and then
/// norm × y / sqrt(mean(y²) + epsilon). An engine that does this itself sends fewer bytes.
struct Projection {
  float epsilon = 0;
  /// `hidden` values.
  std::span<const float> norm;
  /// bf16, row by row: `hidden` rows of `hidden` × taps values.
  std::span<const std::uint16_t> matrix;
};

enum class Mode : std::uint32_t { greedy = 1, sampled = 2 };

class Restartable;

/// `spec` and `prepare` are first called while the server starts; from then on only its data thread calls.
class DSPARK_EXPORT Drafter {
 public:
  Drafter() = default;
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  virtual ~Drafter() = default;

  [[nodiscard]] virtual Spec spec() const = 0;

  /// Called once before listening: the time to register the memory and to warm up.
  virtual void prepare(const Arena& /*arena*/) {}
  /// Called after each accepted HELLO, and before a step of an engine whose settings differ from the last one's.
  virtual void begin_session(std::uint32_t /*max_model_len*/, Mode /*mode*/) {}
  /// The slot is free or starts again, so its memory can go.
  virtual void reset(std::uint32_t /*slot*/) {}
  /// Stores the new rows and drafts. Throwing fails every entry.
  virtual void step(const Batch& batch) = 0;

  /// Asked after a failure. False tells the server's owner that the drafter has failed permanently.
  [[nodiscard]] virtual bool healthy() { return true; }
  /// A JSON object, whose keys join the worker's own in STATS.
  [[nodiscard]] virtual std::string stats() { return "{}"; }

  /// For a drafter that can be replaced while the worker runs; see dspark/restartable.hpp. Asked once.
  [[nodiscard]] virtual Restartable* restartable() { return nullptr; }
  /// Whether a session may have a smaller window than the spec. Its ranges are then shorter, and nothing else changes.
  [[nodiscard]] virtual bool accepts_smaller_window() const { return false; }
  /// Whether it seeds its draws with each entry's `step_id`. If not, sampled steps with different ones are not merged.
  [[nodiscard]] virtual bool reads_step_ids() const { return false; }
  /// Giving one, after `prepare`, offers sessions with projected rows. It must last until the drafter restarts.
  [[nodiscard]] virtual Projection row_projection() const { return {}; }
};

/// Drafts from a digest of the whole window, so that one wrong byte changes the tokens. For tests.
DSPARK_EXPORT std::unique_ptr<Drafter> make_hash_drafter(const Spec& spec);
/// Drafts zeros, for measuring the service alone.
DSPARK_EXPORT std::unique_ptr<Drafter> make_null_drafter(const Spec& spec);

}  // namespace dspark
