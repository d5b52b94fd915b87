#include "base/memory.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/allowance.hpp"
#include "base/setting_error.hpp"
#include "base/text.hpp"

namespace dspark {
namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
/// From Linux 5.14 and 6.1. Older C libraries have no names for them.
constexpr int kMadvisePopulateWrite = 23, kMadviseCollapse = 25;

void* map_or_throw(void* at, std::size_t bytes, int protection, int flags, int fd, std::size_t offset = 0) {
  void* start = ::mmap(at, bytes, protection, flags, fd, static_cast<off_t>(offset));
  if (start == MAP_FAILED) {
    throw ConfigError(fmt::format("cannot map {} of memory: {}; use fewer rows, slots or connections", mib_text(bytes),
                                  errno_text()));
  }
  return start;
}

void* reserve_from_huge_page_boundary(std::size_t bytes) {
  const std::size_t whole_pages_bytes = round_up(bytes, page_bytes());
  auto* const start = static_cast<std::byte*>(
      map_or_throw(nullptr, whole_pages_bytes + kHugePageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1));
  const std::size_t lead_bytes = -reinterpret_cast<std::uintptr_t>(start) % kHugePageBytes;
  if (lead_bytes > 0) ::munmap(start, lead_bytes);
  ::munmap(start + lead_bytes + whole_pages_bytes, kHugePageBytes - lead_bytes);
  return start + lead_bytes;
}

/// Most machines give shared memory no huge pages at a fault, but from Linux 6.1 on they do when asked like this.
void collapse_into_huge_pages(MutableBytes memory) {
  for (std::size_t at = 0; at + kHugePageBytes <= memory.size(); at += kHugePageBytes) {
    // The kernel collapses only what has a page.
    ::madvise(&memory[at], page_bytes(), kMadvisePopulateWrite);
    ::madvise(&memory[at], kHugePageBytes, kMadviseCollapse);
  }
}

/// From the pool of 2 MiB pages, whatever the machine's default size is.
std::optional<Arena> huge_page_arena(std::size_t bytes) try {
  constexpr unsigned kPagesOf2Mib = 21U << MAP_HUGE_SHIFT;
  Fd file(::memfd_create("dspark-arena", MFD_CLOEXEC | MFD_HUGETLB | kPagesOf2Mib));
  if (!file || ::fallocate(file.get(), 0, 0, static_cast<off_t>(bytes)) != 0) return {};
  return adopt_arena(std::move(file));
} catch (const ConfigError&) {
  return {};
}

}  // namespace

std::size_t page_bytes() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

void require_room(std::size_t bytes, std::string_view what) {
  constexpr std::size_t kSmallBytes = std::size_t{1} << 20;
  // For stacks, sockets and the small things that are not asked about.
  constexpr std::size_t kReserveBytes = std::size_t{8} << 20;
  if (bytes < kSmallBytes) return;
  const MemoryRoom room = memory_room();
  if (bytes + kReserveBytes <= room.bytes) return;
  throw SettingError(
      {"max_rows", "max_slots", "max_connections"},
      fmt::format("{} need {} of memory but {} has {} left; give it more, or use fewer rows, slots or connections",
                  what, mib_text(bytes + kReserveBytes), room.owner, mib_text(room.bytes)));
}

void require_room_for_arena(std::size_t bytes) {
  if (bytes > free_huge_pages() * kHugePageBytes) require_room(bytes, "the buffers");
}

void commit(MutableBytes memory) {
  ::madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  if (::madvise(memory.data(), memory.size(), kMadvisePopulateWrite) == 0) return;
  for (std::size_t at = 0; at < memory.size(); at += page_bytes()) {
    std::ignore = *static_cast<volatile std::byte*>(&memory[at]);
  }
}

void Mapping::Unmap::operator()(std::byte* start) const { ::munmap(start, bytes); }

Mapping::Mapping(void* start, std::size_t bytes) : start_(static_cast<std::byte*>(start), Unmap{bytes}) {}

Mapping Mapping::of_file(int fd, std::size_t bytes) {
  Mapping mapping(reserve_from_huge_page_boundary(bytes), bytes);
  map_or_throw(mapping.bytes().data(), bytes, kReadWrite, MAP_SHARED | MAP_FIXED, fd);
  collapse_into_huge_pages(mapping.bytes());
  commit(mapping.bytes());
  return mapping;
}

Mapping Mapping::anonymous(std::size_t bytes) {
  require_room(bytes, "the buffers");
  Mapping mapping(map_or_throw(nullptr, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1), bytes);
  commit(mapping.bytes());
  return mapping;
}

Mapping Mapping::uncommitted(std::size_t bytes) {
  return {map_or_throw(nullptr, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1), bytes};
}

Mapping Mapping::mirrored_rings(std::size_t count, std::size_t ring_bytes) {
  const Fd file = make_memory_file("dspark-rings", count * ring_bytes);
  const std::size_t bytes = 2 * count * ring_bytes;
  Mapping mapping(map_or_throw(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1), bytes);
  for (std::size_t view = 0; view < 2 * count; ++view) {
    map_or_throw(&mapping.bytes()[view * ring_bytes], ring_bytes, kReadWrite, MAP_SHARED | MAP_FIXED, file.get(),
                 view / 2 * ring_bytes);
  }
  return mapping;
}

Fd make_memory_file(const char* name, std::size_t bytes) {
  Fd file = checked_fd(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create");
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw ConfigError(fmt::format("cannot make a buffer of {}: {}; raise `ulimit -f`", mib_text(bytes), errno_text()));
  }
  ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
  return file;
}

Arena make_arena(std::size_t bytes) {
  if (std::optional<Arena> arena = huge_page_arena(round_up(bytes, kHugePageBytes))) return std::move(*arena);
  require_room(bytes, "the buffers");
  return adopt_arena(make_memory_file("dspark-arena", round_up(bytes, page_bytes())));
}

Arena adopt_arena(Fd file) {
  struct Owner {
    Mapping mapping;
    Fd file;
  };
  struct stat status {};
  ::fstat(file.get(), &status);
  Mapping mapping = Mapping::of_file(file.get(), static_cast<std::size_t>(status.st_size));
  const auto owner = std::make_shared<Owner>(Owner{std::move(mapping), std::move(file)});
  return {owner->mapping.bytes(), owner->file.get(), owner};
}

void copy_past_cache(Bytes from, MutableBytes to) {
  std::size_t done = 0;
#ifdef __SSE2__
  if (reinterpret_cast<std::uintptr_t>(to.data()) % sizeof(__m128i) == 0) {
    for (; done + sizeof(__m128i) <= from.size(); done += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(&to[done]),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(&from[done])));
    }
    _mm_sfence();
  }
#endif
  copy_bytes(from.subspan(done), to.subspan(done));
}

bool lock_in_memory(Bytes memory) { return ::mlock(memory.data(), memory.size()) == 0; }

std::string memlock_advice(std::size_t needed_bytes) {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  return fmt::format(
      "{} must be locked in memory and the limit is {}; set LimitMEMLOCK=infinity under systemd, "
      "--ulimit memlock=-1 under Docker, or `ulimit -l unlimited` in a shell",
      mib_text(needed_bytes), limit.rlim_cur == RLIM_INFINITY ? "unlimited" : mib_text(limit.rlim_cur));
}

}  // namespace dspark
