#include "tools/retries.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

namespace dspark::tools {
namespace {

/// Each driver has names of its own, such as `local_ack_timeout_err` and `completer_retry_err`.
bool counts_retries(std::string_view name) {
  constexpr std::array kMarks = {"retr", "timeout", "seq", "rnr", "duplicate"};
  return std::ranges::any_of(kMarks, [&](const char* mark) { return name.find(mark) != std::string_view::npos; });
}

}  // namespace

RetryCounters::RetryCounters(const transport::Path& path)
    : folder_(fmt::format("/sys/class/infiniband/{}/ports/{}/hw_counters", path.device, path.port)),
      at_start_(read()) {}

RetryCounters::Counts RetryCounters::since_start() const {
  Counts counts = read();
  for (const auto& [name, before] : at_start_) counts[name] -= std::min(counts[name], before);
  return counts;
}

RetryCounters::Counts RetryCounters::read() const {
  Counts counts;
  std::error_code no_folder;
  for (const auto& file : std::filesystem::directory_iterator(folder_, no_folder)) {
    const std::string name = file.path().filename();
    if (counts_retries(name)) std::ifstream(file.path()) >> counts[name];
  }
  return counts;
}

}  // namespace dspark::tools
