#include "ops/status_file.hpp"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <sys/stat.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <random>

#include "base/setting_error.hpp"
#include "base/text.hpp"

namespace dspark::ops {
namespace {

using namespace std::chrono_literals;

/// Each HOST:PORT once and with no scheme, which is what monitors of PLI Labs' worker expect.
std::vector<std::string> listeners_of(const std::vector<std::string>& endpoints) {
  std::vector<std::string> listeners;
  for (const std::string& endpoint : endpoints) {
    std::string address = endpoint.substr(endpoint.rfind('/') + 1);
    if (std::ranges::count(listeners, address) == 0) listeners.push_back(std::move(address));
  }
  return listeners;
}

[[noreturn]] void throw_cannot_write(const std::string& path, int error) {
  throw SettingError({"status_file"},
                     fmt::format("cannot write the status file {}: {}; choose a folder that exists and is writable",
                                 path, errno_text(error)));
}

}  // namespace

void check_status_path(const std::string& path) {
  struct stat existing {};
  if (::stat(path.c_str(), &existing) == 0 && !S_ISREG(existing.st_mode)) {
    throw SettingError({"status_file"},
                       fmt::format("the status file {} is not a regular file; give the path of one", path));
  }
  const std::string folder = std::filesystem::path(path).replace_filename(".");
  if (::faccessat(AT_FDCWD, folder.c_str(), W_OK, AT_EACCESS) != 0) throw_cannot_write(path, errno);
}

StatusFile::StatusFile(std::string path, const std::vector<std::string>& endpoints, std::function<std::string()> stats)
    : path_(std::move(path)), listeners_(listeners_of(endpoints)), stats_(std::move(stats)) {
  check_status_path(path_);
  const int error = write();
  if (error != 0 && error != ENOSPC && error != EDQUOT) throw_cannot_write(path_, error);
  log_change(error);
  ticker_.emplace("dspark-status", 5s, [this] { log_change(write()); });
}

void StatusFile::log_change(int error) {
  if (std::exchange(last_error_, error) == error) return;
  error != 0 ? log::warn("cannot update {}: {}", path_, errno_text(error)) : log::info("{} is updated again", path_);
}

int StatusFile::write() const {
  auto status = nlohmann::json::parse(stats_());
  status["listeners"] = listeners_;
  status["pid"] = ::getpid();
  status["time"] = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr)));
  const std::string text = status.dump(-1, ' ', /*ensure_ascii=*/true) + '\n';

  // Not by mkstemp, whose files ignore the umask.
  const std::string temporary = fmt::format("{}.{:08x}", path_, std::random_device{}());
  const Fd file(::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644));
  if (!file) return errno;
  errno = ENOSPC;  // What a short write means.
  if (::write(file.get(), text.data(), text.size()) == std::ssize(text) &&
      ::rename(temporary.c_str(), path_.c_str()) == 0) {
    return 0;
  }
  const int error = errno;
  ::unlink(temporary.c_str());
  return error;
}

}  // namespace dspark::ops
