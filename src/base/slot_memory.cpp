#include "base/slot_memory.hpp"

#include <sys/mman.h>

#include "base/allowance.hpp"
#include "base/log.hpp"
#include "base/text.hpp"

namespace dspark {

SlotMemory::SlotMemory(std::size_t slot_count, std::size_t slot_bytes, Layout layout)
    : layout_(layout),
      slot_bytes_(round_up(slot_bytes, page_bytes())),
      stride_bytes_(layout == Layout::mirrored ? 2 * slot_bytes_ : slot_bytes_),
      is_resident_(slot_count * slot_bytes_ <= kMaxResidentBytes),
      mapping_(layout == Layout::mirrored ? Mapping::mirrored_rings(slot_count, slot_bytes_)
                                          : Mapping::uncommitted(slot_count * slot_bytes_)) {
  const MutableBytes all = mapping_.bytes();
  if (is_resident_) {
    require_room(slot_count * slot_bytes_, "the windows");
    commit(all);
  } else {
    // A huge page would commit 2 MiB for the first row, and a core dump would read every page that was never used.
    ::madvise(all.data(), all.size(), MADV_NOHUGEPAGE);
    ::madvise(all.data(), all.size(), MADV_DONTDUMP);
  }
}

void SlotMemory::warn_if_it_cannot_fill() const {
  const MemoryRoom room = memory_room();
  const std::size_t bytes = mapping_.bytes().size() / stride_bytes_ * slot_bytes_;
  if (is_resident_ || bytes <= room.bytes) return;
  log::warn(
      "full windows would take {} and {} has {} left, so long requests can get this process killed; lower window or "
      "max_slots",
      mib_text(bytes), room.owner, mib_text(room.bytes));
}

void SlotMemory::discard(std::size_t slot) const {
  if (!is_resident_) ::madvise(of(slot).data(), slot_bytes_, layout_ == Layout::mirrored ? MADV_REMOVE : MADV_DONTNEED);
}

}  // namespace dspark
