#include "base/allowance.hpp"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <thread>
#include <vector>

#include "base/log.hpp"
#include "base/text.hpp"

namespace dspark {
namespace {

using std::filesystem::path;

/// The word at `index`. Nothing if the file is missing, or has "max" or -1 there.
std::optional<std::size_t> number_in(const path& file, int index = 0) {
  std::ifstream words(file);
  std::string word;
  for (int skipped = 0; skipped <= index; ++skipped) words >> word;
  return parse_number<std::size_t>(word);
}

/// Of a file with a key and a number on each line.
std::optional<std::size_t> number_named(const path& file, std::string_view key) {
  std::ifstream words(file);
  for (std::string word; words >> word;) {
    if (word == key && words >> word) return parse_number<std::size_t>(word);
  }
  return {};
}

/// This process's cgroup and all above it, any of which may have the limit. A container sees only the last of them.
std::vector<path> cgroup_folders(std::string_view controller) {
  std::vector<path> folders;
  std::ifstream lines("/proc/self/cgroup");
  for (std::string line; std::getline(lines, line);) {
    // Version 2 names no controllers.
    const auto [controllers, group] = split_once(split_once(line, ':').second, ':');
    if (!controllers.empty() &&
        fmt::format(",{},", controllers).find(fmt::format(",{},", controller)) == std::string::npos)
      continue;
    folders.push_back(path("/sys/fs/cgroup") / controllers);
    for (const path& part : path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

std::optional<std::size_t> room_in(const path& cgroup) {
  const bool is_version_1 = number_in(cgroup / "memory.usage_in_bytes").has_value();
  const auto limit = number_in(cgroup / (is_version_1 ? "memory.limit_in_bytes" : "memory.max"));
  const auto used = number_in(cgroup / (is_version_1 ? "memory.usage_in_bytes" : "memory.current"));
  if (!limit || !used) return {};
  std::size_t reclaimable = 0;
  for (const std::string_view key : {"active_file", "inactive_file", "slab_reclaimable"}) {
    reclaimable +=
        number_named(cgroup / "memory.stat", fmt::format("{}{}", is_version_1 ? "total_" : "", key)).value_or(0);
  }
  return *limit - std::min(*limit, *used - std::min(*used, reclaimable));
}

std::optional<double> quota_in(const path& cgroup) {
  const bool is_version_1 = number_in(cgroup / "cpu.cfs_period_us").has_value();
  const auto quota_us = number_in(cgroup / (is_version_1 ? "cpu.cfs_quota_us" : "cpu.max"));
  const auto period_us = is_version_1 ? number_in(cgroup / "cpu.cfs_period_us") : number_in(cgroup / "cpu.max", 1);
  if (!quota_us || !period_us) return {};
  return static_cast<double>(*quota_us) / static_cast<double>(*period_us);
}

unsigned allowed_cores() {
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) == 0) return static_cast<unsigned>(CPU_COUNT(&cores));
  return std::max(1U, std::thread::hardware_concurrency());
}

}  // namespace

MemoryRoom memory_room() {
  const auto available_kib = number_named("/proc/meminfo", "MemAvailable:");
  const std::size_t swap_kib = number_named("/proc/meminfo", "SwapFree:").value_or(0);
  MemoryRoom room{available_kib ? (*available_kib + swap_kib) << 10 : std::numeric_limits<std::size_t>::max(),
                  "this machine"};
  for (const path& cgroup : cgroup_folders("memory")) {
    if (const auto bytes = room_in(cgroup); bytes && *bytes < room.bytes) room = {*bytes, "its cgroup"};
  }
  return room;
}

std::size_t free_huge_pages() {
  return number_in("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").value_or(0);
}

std::optional<double> cpu_quota() {
  const double allowed = allowed_cores();
  double cores = allowed;
  for (const path& cgroup : cgroup_folders("cpu")) cores = std::min(cores, quota_in(cgroup).value_or(cores));
  return cores < allowed ? std::optional(cores) : std::nullopt;
}

unsigned usable_cores() { return std::max(1U, static_cast<unsigned>(cpu_quota().value_or(allowed_cores()))); }

Duration affordable_spin(Duration wanted, unsigned polling_threads) {
  const std::optional<double> quota = cpu_quota();
  if (wanted == Duration{} || !quota || *quota > polling_threads) return wanted;
  log::info("sleeping between rounds in place of polling, which the CPU quota of {:.2f} cores does not cover", *quota);
  return {};
}

}  // namespace dspark
