#pragma once

#include "base/memory.hpp"

namespace dspark {

/// An equal stretch of memory for each slot.
///
/// If all of it is small, it is resident from the start, so that no round takes a page fault and a NIC can be given
/// the whole. Otherwise a page is committed when it is first written, and given back by `discard`.
class SlotMemory {
 public:
  static constexpr std::size_t kMaxResidentBytes = std::size_t{48} << 20;
  enum class Layout {
    plain,
    /// Each stretch is followed by a second view of itself, so that a run across its end is contiguous.
    mirrored,
  };

  /// `slot_bytes` is rounded up to whole pages. Throws ConfigError.
  SlotMemory(std::size_t slot_count, std::size_t slot_bytes, Layout layout);

  /// With its mirror, if it has one. It starts as zeros.
  [[nodiscard]] MutableBytes of(std::size_t slot) const {
    return mapping_.bytes().subspan(slot * stride_bytes_, stride_bytes_);
  }
  [[nodiscard]] MutableBytes all() const { return mapping_.bytes(); }
  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }
  /// All of it if it is resident, and else nothing.
  [[nodiscard]] Bytes resident() const { return is_resident_ ? mapping_.bytes() : Bytes{}; }

  void warn_if_it_cannot_fill() const;

  /// The slot's contents are no longer needed.
  void discard(std::size_t slot) const;

 private:
  Layout layout_;
  std::size_t slot_bytes_;
  std::size_t stride_bytes_;
  bool is_resident_;
  Mapping mapping_;
};

}  // namespace dspark
