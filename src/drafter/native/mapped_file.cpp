#include "drafter/native/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdint>

#include "base/fd.hpp"
#include "base/memory.hpp"
#include "base/text.hpp"
#include "dspark/error.hpp"

namespace dspark::native {

MappedFile::MappedFile(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for ever.
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) throw ConfigError("cannot open it: " + errno_text());
  if (!S_ISREG(status.st_mode)) throw ConfigError("it is not a regular file");
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return;
  void* memory = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) throw ConfigError("cannot map it: " + errno_text());
  memory_ = {static_cast<std::byte*>(memory), Unmap{size}};
}

void MappedFile::Unmap::operator()(std::byte* memory) const { munmap(memory, bytes); }

void MappedFile::release(Bytes part) const {
  const auto offset = static_cast<std::size_t>(part.data() - memory_.get());
  const std::size_t into_page = offset % page_bytes();
  madvise(memory_.get() + offset - into_page, into_page + part.size(), MADV_DONTNEED);
}

}  // namespace dspark::native
