#include "drafter/child/process.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "base/setting_error.hpp"
#include "base/text.hpp"
#include "base/unix_socket.hpp"
#include "drafter/child/lines.hpp"

namespace dspark::child {
namespace {

constexpr const char* kGone = "it has gone";
/// The same on x86-64 and Arm. Older kernel headers have no name for it.
constexpr long kSysPidfdOpen = 434;
constexpr Duration kLastWaitForExit = std::chrono::seconds{1};

[[noreturn]] void throw_cannot_run(const std::string& program, int error) {
  throw SettingError({"python", "drafter"},
                     fmt::format("cannot run {}: {}; check its path", program, errno_text(error)));
}

class SpawnSettings {
 public:
  SpawnSettings(int control_fd, int output_fd) {
    posix_spawn_file_actions_init(&files_);
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
      posix_spawn_file_actions_adddup2(&files_, output_fd, stream);
    posix_spawn_file_actions_adddup2(&files_, control_fd, kControlFd);
    posix_spawn_file_actions_addopen(&files_, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    // A group of its own keeps the terminal's Ctrl-C from it, and lets us kill whatever it starts.
    posix_spawnattr_init(&attributes_);
    posix_spawnattr_setflags(&attributes_, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    sigset_t signals;
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes_, &signals);
    sigaddset(&signals, SIGPIPE);
    posix_spawnattr_setsigdefault(&attributes_, &signals);
  }
  SpawnSettings(const SpawnSettings&) = delete;
  SpawnSettings& operator=(const SpawnSettings&) = delete;
  ~SpawnSettings() {
    posix_spawn_file_actions_destroy(&files_);
    posix_spawnattr_destroy(&attributes_);
  }

  int spawn(const std::vector<std::string>& command) {
    std::vector<char*> arguments(command.size() + 1);
    for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = const_cast<char*>(command[i].c_str());
    pid_t pid = 0;
    if (const int error = ::posix_spawnp(&pid, arguments[0], &files_, &attributes_, arguments.data(), environ)) {
      throw_cannot_run(command[0], error);
    }
    return pid;
  }

 private:
  posix_spawn_file_actions_t files_{};
  posix_spawnattr_t attributes_{};
};

/// When one end of a pipe closes, the kernel signals the owner of the other. We hold both, so however this process
/// ends, even by SIGKILL, the whole group is killed.
void kill_group_on_close(const PipeEnds& pipe, int group) {
  for (const int end : {pipe.read.get(), pipe.write.get()}) {
    ::fcntl(end, F_SETOWN, -group);
    ::fcntl(end, F_SETSIG, SIGKILL);
    ::fcntl(end, F_SETFL, O_ASYNC);
  }
}

}  // namespace

void require_program(const std::string& program) {
  const char* const path = ::secure_getenv("PATH");
  std::string_view folders = program.find('/') != std::string::npos ? "" : path != nullptr ? path : "/bin:/usr/bin";
  do {
    const auto [folder, rest] = split_once(folders, ':');
    const std::filesystem::path file = std::filesystem::path(folder) / program;
    if (::access(file.c_str(), X_OK) == 0) {
      if (std::filesystem::is_regular_file(file)) return;
      errno = EACCES;
    }
    folders = rest;
  } while (!folders.empty());
  throw_cannot_run(program, errno);
}

Process::Process(const std::vector<std::string>& command) {
  Fd theirs;
  std::tie(control_, theirs) = make_socket_pair();
  PipeEnds output = make_pipe();
  relay_.emplace(std::move(output.read));
  pid_ = SpawnSettings(theirs.get(), output.write.get()).spawn(command);
  kill_group_on_close(lifeline_, pid_);
  // Where this fails, as before Linux 5.3, the socket's closing still tells.
  exited_ = Fd(static_cast<int>(::syscall(kSysPidfdOpen, pid_, 0)));
}

Process::~Process() {
  if (pid_ == 0) return;
  kill({}, -1);
  reap(Clock::now() + kLastWaitForExit);
}

void Process::send(std::string_view line, std::span<const int> descriptors) {
  if (!send_with_fds(control_.get(), std::as_bytes(std::span(line)), descriptors)) throw std::runtime_error(kGone);
}

void Process::receive() {
  const bool has_exited = is_readable(exit_fd());
  std::array<char, 16384> chunk{};
  const ssize_t bytes = ::recv(control_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
  if (bytes < 0 && errno == EAGAIN && !has_exited) return;
  if (bytes <= 0) throw std::runtime_error(kGone);
  unread_.append(chunk.data(), static_cast<std::size_t>(bytes));
}

std::optional<std::string> Process::next_line() {
  const std::size_t end = unread_.find('\n');
  if (std::min(end, unread_.size()) > kMaxLineBytes) throw std::runtime_error("it wrote a line of over 64 KiB");
  if (end == std::string::npos) return {};
  std::string line = unread_.substr(0, end);
  unread_.erase(0, end + 1);
  return line;
}

void Process::kill(Duration grace, int hurry_fd) const {
  ::shutdown(control_.get(), SHUT_RDWR);
  std::array<pollfd, 2> fds = {{{exit_fd(), POLLIN, 0}, {hurry_fd, POLLIN, 0}}};
  poll_until(fds, Clock::now() + grace);
  // It is not reaped yet, so its id cannot have gone to another process.
  ::kill(-pid_, SIGKILL);
  ::kill(pid_, SIGKILL);
}

std::optional<std::string> Process::reap(Time deadline) {
  int status = 0;
  // It is polled, since a process under a debugger has exited by its descriptor long before it can be reaped.
  while (::waitpid(pid_, &status, WNOHANG) == 0) {
    if (Clock::now() >= deadline) return {};
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
  pid_ = 0;
  relay_.reset();
  return WIFSIGNALED(status) ? fmt::format("signal {}", WTERMSIG(status))
                             : fmt::format("status {}", WEXITSTATUS(status));
}

}  // namespace dspark::child
