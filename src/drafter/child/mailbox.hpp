// The shared memory that calls to a child drafter cross in. docs/child-protocol.md has the layout.
#pragma once

#include <atomic>

#include "base/memory.hpp"
#include "dspark/drafter.hpp"
#include "protocol/slot_set.hpp"

namespace dspark::child {

enum class Op : std::uint32_t { step = 1, begin_session, stats, health };
enum class Outcome : std::uint32_t { ok, request_error, backend_error };

/// One direction's signal, on a cache line of its own.
struct alignas(64) Bell {
  /// The number of the latest call, or of the latest answer.
  std::atomic<std::uint64_t> count;
  /// The listener is, or is about to be, asleep on the eventfd.
  std::atomic<std::uint32_t> listener_asleep;
};

struct alignas(64) Call {
  Op op;
  /// A bit for each slot to forget before the call.
  std::uint32_t reset_slots;
  std::uint32_t max_model_len;
  Mode mode;
  std::uint64_t step_id;
  /// Within the arena.
  std::uint64_t rows_offset;
  std::uint64_t rows_bytes;
  std::uint32_t entry_count;
  std::uint32_t want_margins;
  /// 1 if `Layout::stats` starts with a step id for each entry.
  std::uint32_t has_step_ids;
  /// The `RowFormat::States` of the rows.
  std::uint32_t states;
};

struct alignas(64) Answer {
  std::uint64_t generation;
  Outcome outcome;
  std::uint32_t stats_bytes;
};

/// An `Entry` up to its step id.
using EntryRecord = std::array<std::byte, offsetof(Entry, step_id)>;

struct Layout {
  Bell called;
  Bell answered;
  Call call;
  Answer answer;
  std::array<EntryRecord, kMaxSlots> entries;
  std::array<std::uint8_t, 64> failed;
  std::array<char, 16384> stats;
  // The result arrays follow.
};
static_assert(sizeof(EntryRecord) == 64 && offsetof(Layout, entries) == 256 && sizeof(Layout) == 18752);

/// With more than 32 slots, this follows the result arrays and takes the place of the fields of the same names.
struct alignas(64) WideLayout {
  std::array<EntryRecord, kMaxExtendedSlots> entries;
  std::array<std::uint8_t, kMaxExtendedSlots> failed;
  protocol::SlotSet reset_slots;
};
static_assert(offsetof(WideLayout, failed) == 16384 && offsetof(WideLayout, reset_slots) == 16640);

class Mailbox {
 public:
  struct Files {
    Fd memory;
    Fd call_event;
    Fd answer_event;
  };
  static Files make_files(const Geometry& geometry);

  Mailbox(Files files, const Geometry& geometry);

  [[nodiscard]] Layout& layout() const { return *reinterpret_cast<Layout*>(memory_.bytes().data()); }
  [[nodiscard]] Results results(std::size_t entry_count, Mode mode) const;
  void write_entries(std::span<const Entry> entries) const;
  /// Of the call in the mailbox.
  void read_entries(std::span<Entry> entries) const;
  [[nodiscard]] protocol::SlotSet reset_slots() const;
  /// After the call has been written.
  void set_reset_slots(const protocol::SlotSet& slots) const;
  [[nodiscard]] const Files& files() const { return files_; }

  void ring_call(std::uint64_t number) const;
  void ring_answer(std::uint64_t number) const;
  /// Both wait for the count to leave `seen`: polling for `spin`, then asleep. False if the deadline passes or
  /// `stop_fd` turns readable first.
  [[nodiscard]] bool await_call(std::uint64_t seen, Duration spin, int stop_fd) const;
  [[nodiscard]] bool await_answer(std::uint64_t seen, Duration spin, Time deadline, int stop_fd) const;

 private:
  [[nodiscard]] EntryRecord* records() const;
  /// During a step, they take the place of the stats.
  [[nodiscard]] MutableBytes step_ids() const { return std::as_writable_bytes(std::span(layout().stats)); }

  Files files_;
  std::size_t num_spec_;
  std::size_t positions_;
  Mapping memory_;
  /// Null with up to 32 slots.
  WideLayout* wide_;
};

}  // namespace dspark::child
