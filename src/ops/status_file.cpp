#include "ops/status_file.hpp"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <sys/stat.h>

#include <nlohmann/json.hpp>

#include "base/text.hpp"
#include "dspark/error.hpp"

namespace dspark::ops {

using namespace std::chrono_literals;

StatusFile::StatusFile(std::string path, std::vector<std::string> listeners, std::function<std::string()> stats)
    : path_(std::move(path)), listeners_(std::move(listeners)), stats_(std::move(stats)) {
  struct stat existing {};
  if (::stat(path_.c_str(), &existing) == 0 && !S_ISREG(existing.st_mode)) {
    throw ConfigError(fmt::format("--status-file {} is not a regular file; give the path of one", path_));
  }
  if (const int error = write()) {
    throw ConfigError(fmt::format("cannot write --status-file {}: {}; choose a folder that exists and is writable",
                                  path_, errno_text(error)));
  }
  ticker_.emplace("dspark-status", 5s, [this] {
    const int error = write();
    if (std::exchange(last_error_, error) == error) return;
    error != 0 ? log::warn("cannot update {}: {}", path_, errno_text(error)) : log::info("{} is updated again", path_);
  });
}

int StatusFile::write() const {
  auto status = nlohmann::json::parse(stats_());
  status["listeners"] = listeners_;
  status["pid"] = ::getpid();
  status["time"] = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr)));
  const std::string text = status.dump() + '\n';

  std::string temporary = path_ + ".XXXXXX";
  const Fd file(::mkostemp(temporary.data(), O_CLOEXEC));
  if (!file) return errno;
  errno = ENOSPC;  // What a short write means.
  if (::write(file.get(), text.data(), text.size()) == std::ssize(text) && ::fchmod(file.get(), 0644) == 0 &&
      ::rename(temporary.c_str(), path_.c_str()) == 0) {
    return 0;
  }
  const int error = errno;
  ::unlink(temporary.c_str());
  return error;
}

}  // namespace dspark::ops
