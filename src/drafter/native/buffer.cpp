#include "drafter/native/buffer.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>

#include "base/memory.hpp"
#include "base/setting_error.hpp"
#include "base/text.hpp"

namespace dspark::native {
namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

}  // namespace

Buffer::Buffer(std::size_t bytes) {
  require_room(bytes, "the drafter's next weights or buffers");
  const bool huge = bytes >= kHugePageBytes;
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? kHugePageBytes : kCacheLineBytes, std::max(bytes, kCacheLineBytes)) != 0) {
    throw SettingError(
        {"window", "max_slots", "max_rows"},
        fmt::format("cannot allocate {} for the drafter; lower window, max_slots or max_rows", mib_text(bytes)));
  }
  memory_.reset(static_cast<std::byte*>(memory));
  // Only advice: small pages work too.
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
}

RowBuffer::RowBuffer(std::size_t rows, std::size_t width) {
  const std::size_t stride = row_stride(width);
  memory_ = Buffer(rows * stride * sizeof(float));
  rows_ = {reinterpret_cast<float*>(memory_.data()), stride, rows};
  std::fill_n(rows_.data, rows * stride, 0.0F);
}

}  // namespace dspark::native
