#include "drafter/checkpoint/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "base/text.hpp"

namespace dspark::checkpoint {

// Without O_NONBLOCK, opening a named pipe would wait for ever.
File::File(std::filesystem::path path)
    : path_(std::move(path)), fd_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status {};
  if (!fd_ || ::fstat(fd_.get(), &status) != 0) {
    const int cause = errno;
    std::error_code no_link;
    const std::filesystem::path link = std::filesystem::read_symlink(path_, no_link);
    if (cause != ENOENT || no_link) refuse("cannot open it: " + errno_text(cause));
    refuse(
        fmt::format("it is a broken link to {}; mount or copy the folder that it points into as well", link.string()));
  }
  if (!S_ISREG(status.st_mode)) refuse("it is not a regular file");
  size_ = static_cast<std::uint64_t>(status.st_size);
  modified_ = status.st_mtim;

  std::string start(std::min<std::uint64_t>(size_, 64), '\0');
  read(0, std::as_writable_bytes(std::span(start)));
  if (start.starts_with("version https://git-lfs")) {
    refuse("it is a Git LFS pointer and not the file itself; install git-lfs and run `git lfs pull`");
  }
  if (start.starts_with("<!") || start.starts_with("<html")) {
    refuse("it is a web page; download the file from its resolve/ address, not its blob/ one");
  }
}

void File::read(std::uint64_t offset, MutableBytes to) const {
  while (!to.empty()) {
    const ssize_t count = ::pread(fd_.get(), to.data(), to.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse("cannot read it: " + errno_text());
    if (count == 0) break;
    offset += static_cast<std::uint64_t>(count);
    to = to.subspan(static_cast<std::size_t>(count));
  }
  struct stat now {};
  if (!to.empty() || ::fstat(fd_.get(), &now) != 0 || static_cast<std::uint64_t>(now.st_size) != size_ ||
      now.st_mtim.tv_sec != modified_.tv_sec || now.st_mtim.tv_nsec != modified_.tv_nsec) {
    refuse("it changed while it was being loaded; start again once it is complete");
  }
}

std::string File::text(std::size_t max_bytes) const {
  if (size_ > max_bytes) {
    refuse(fmt::format("it has {}, over the limit of {}; fetch it again", mib_text(size_), mib_text(max_bytes)));
  }
  std::string text(size_, '\0');
  read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::refuse(std::string_view reason) const {
  // The name may come from an index, and the reason may quote the file.
  constexpr std::size_t kMaxReasonBytes = 600;
  const std::string shown = path_.parent_path() / printable(name());
  throw ConfigError(fmt::format("{}: {}", shown, printable(reason.substr(0, kMaxReasonBytes))));
}

}  // namespace dspark::checkpoint
