#pragma once

#include <atomic>
#include <optional>

#include "base/bytes.hpp"

namespace dspark::transport::shm {

/// What one end of a pipe tells the other. Each word has a cache line of its own.
struct Cursor {
  /// How many bytes it has written, or read, since the start.
  alignas(64) std::atomic<std::uint64_t> position;
  /// It sleeps on its bell, or is about to. The other end clears this, and rings.
  alignas(64) std::atomic<std::uint32_t> asleep;
};

/// The sockets on which one end is woken, and wakes the other, by a byte. They must outlive the pipe.
struct Bells {
  int ours = -1;
  int theirs = -1;
};

/// One end of a stream of bytes through a ring in shared memory.
///
/// The other end may write anything to that memory at any time. So this end keeps its own position to itself, checks
/// the other's before each use, and copies bytes out before anyone looks at them.
class Pipe {
 public:
  Pipe(Cursor& ours, Cursor& theirs, MutableBytes ring, Bells bells)
      : ours_(&ours), theirs_(&theirs), ring_(ring), bells_(bells) {}

  /// Each copies one chunk at most, so that the two ends can copy side by side. They give the bytes moved, which may
  /// be 0, or nothing if the other end's position is impossible.
  [[nodiscard]] std::optional<std::size_t> write_some(Bytes bytes);
  [[nodiscard]] std::optional<std::size_t> read_some(MutableBytes into);
  /// Shows the other end what has been moved. It makes a system call only if that end sleeps.
  void publish();

  /// Asks for the bell to be rung at the other end's next `publish`. False if that end has gone.
  [[nodiscard]] bool prepare_to_sleep();
  /// Whether the other end has published anything since the last `read_some` or `write_some` that moved nothing.
  [[nodiscard]] bool has_news() const { return theirs_->position != their_position_; }
  [[nodiscard]] int bell() const { return bells_.ours; }

 private:
  /// How much of `wanted` can be copied in one piece.
  [[nodiscard]] MutableBytes chunk(std::size_t wanted) const;

  Cursor* ours_;
  Cursor* theirs_;
  MutableBytes ring_;
  Bells bells_;
  std::uint64_t position_ = 0;
  /// A cached copy, refreshed only when the ring looks full or empty.
  std::uint64_t their_position_ = 0;
};

}  // namespace dspark::transport::shm
