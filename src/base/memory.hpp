// Memory that a NIC, the kernel or another process reaches directly.
#pragma once

#include <memory>
#include <string>

#include "base/bytes.hpp"
#include "base/fd.hpp"
#include "dspark/arena.hpp"

namespace dspark {

std::size_t page_bytes();

/// Owns an address range from mmap.
class Mapping {
 public:
  Mapping() = default;

  /// Maps the first `bytes` of a file, shared and writable, with every page touched. Throws ConfigError.
  static Mapping of_file(int fd, std::size_t bytes);
  /// Zeros that only this process sees.
  static Mapping anonymous(std::size_t bytes);
  /// The same, but a page takes memory only once it is written. It may be larger than the machine.
  static Mapping uncommitted(std::size_t bytes);
  /// `count` rings of `ring_bytes` (whole pages) each. Every ring is followed by a second view of itself, so that a
  /// stretch across its end is contiguous. They are uncommitted too.
  static Mapping mirrored_rings(std::size_t count, std::size_t ring_bytes);

  [[nodiscard]] MutableBytes bytes() const { return {start_.get(), start_.get_deleter().bytes}; }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* start) const;
  };
  Mapping(void* start, std::size_t bytes);

  std::unique_ptr<std::byte, Unmap> start_{nullptr, Unmap{0}};
};

/// Throws ConfigError unless so much more can be written. Writing too much does not fail: the kernel kills the process.
void require_room(std::size_t bytes, std::string_view what);

/// The same for an arena, which may also come from the huge pages.
void require_room_for_arena(std::size_t bytes);

/// Takes the page faults now, after asking for huge pages, so that no round takes them.
void commit(MutableBytes memory);

/// A file in memory, of a size that nobody can change.
Fd make_memory_file(const char* name, std::size_t bytes);

/// At least `bytes`, on huge pages where the machine gives some.
Arena make_arena(std::size_t bytes);
/// Maps an arena that another process made.
Arena adopt_arena(Fd file);

/// A copy that does not fetch or evict cache lines where the CPU allows, so that its cost does not depend on whether
/// the destination fits the cache.
void copy_past_cache(Bytes from, MutableBytes to);

/// Keeps the pages from being swapped out. False if the limit forbids it.
bool lock_in_memory(Bytes memory);

/// Says what is needed, what the limit is and how to raise it.
std::string memlock_advice(std::size_t needed_bytes);

}  // namespace dspark
