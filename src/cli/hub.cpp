#include "cli/hub.hpp"

#include <fmt/format.h>

#include <array>
#include <cstdlib>

#include "drafter/checkpoint/json.hpp"
#include "drafter/child/process.hpp"

namespace dspark::cli {
namespace {

/// There is no deadline, since a large file may take hours. The hub's library gives up on a transfer that stalls.
std::string first_line_of(child::Process& process) {
  for (;;) {
    if (std::optional<std::string> line = process.next_line()) return std::move(*line);
    std::array<pollfd, 2> fds = {{{process.control_fd(), POLLIN, 0}, {process.exit_fd(), POLLIN, 0}}};
    poll_until(fds, kNever);
    process.receive();
  }
}

}  // namespace

std::string python_interpreter(const std::string& given) {
  const char* from_environment = ::secure_getenv("DSPARKD_PYTHON");
  return !given.empty() ? given : from_environment != nullptr ? from_environment : "python3";
}

checkpoint::Download download_with(std::string python) {
  return [python = std::move(python)](const checkpoint::HubFile& file) -> std::optional<std::filesystem::path> {
    std::string line;
    try {
      child::Process process({python, "-m", "dsparkd._hub", file.repository, file.commit, file.name,
                              file.required ? "required" : "optional"});
      line = first_line_of(process);
    } catch (const std::exception&) {
      throw ConfigError(
          fmt::format("{} is not a folder, and {} could not fetch it from the hub; install the dsparkd and "
                      "huggingface-hub packages there, check --python, or download the checkpoint and give its folder",
                      file.repository, python));
    }
    const checkpoint::Json answer = checkpoint::parse_object(line, "the downloader's answer");
    if (answer.contains("error")) throw ConfigError(checkpoint::text_of(answer["error"]));
    const std::string path = checkpoint::text_of(checkpoint::member(answer, "path"));
    return path.empty() ? std::nullopt : std::optional(path);
  };
}

}  // namespace dspark::cli
