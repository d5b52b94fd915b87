#include "ops/doctor.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <filesystem>
#include <fstream>

#include "base/allowance.hpp"
#include "base/memory.hpp"
#include "base/text.hpp"
#include "dspark/error.hpp"
#include "transport/tcp/uring.hpp"

namespace dspark::ops {
namespace {

using Verdict = Finding::Verdict;
using transport::RdmaPort;

/// Empty if there is no such file.
std::string first_line(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

Finding judge(std::string subject, bool good, std::string detail, std::string fix, Verdict otherwise = Verdict::warn) {
  return {std::move(subject), good ? Verdict::ok : otherwise, std::move(detail), good ? "" : std::move(fix)};
}

void examine_port(const RdmaPort& port, std::vector<Finding>& findings) {
  const std::string name = fmt::format("{} port {}", port.device, port.number);
  if (port.fabric == transport::Fabric::iwarp) {
    return findings.push_back({"port type", Verdict::warn, name + " is iWARP, which is not supported",
                               "switch the card to RoCE, or use TCP"});
  }
  if (port.fabric == transport::Fabric::other) {
    return findings.push_back({"port type", Verdict::warn, name + " is neither RoCE nor InfiniBand", "use TCP"});
  }
  findings.push_back(
      judge("port state", port.active, fmt::format("{} is {}", name, port.active ? "active" : "down"),
            port.is_roce() ? "bring its network interface up" : "check the cable and the subnet manager"));
  findings.push_back(judge("MTU", port.mtu_bytes == 4096, fmt::format("{} uses {} bytes", name, port.mtu_bytes),
                           port.is_roce() ? "set an MTU of at least 4200 on the interface and the switches"
                                          : "raise the MTU in the subnet manager"));
  findings.push_back(judge("GID table", !port.is_roce() || transport::has_routable_gid({port}),
                           name + transport::describe_gids({port}),
                           "give its network interface an IP address, and enable RoCE v2"));
}

Finding examine_address(const std::vector<RdmaPort>& ports, const transport::Ip& address) {
  try {
    const auto [port, entry] = transport::choose_gid(ports, address, {}, {});
    return {"address", Verdict::ok, fmt::format("it is GID {} of {} port {}", entry.index, port.device, port.number)};
  } catch (const transport::GidError& error) {
    if (std::ranges::none_of(ports, &RdmaPort::is_infiniband))
      return {"address", Verdict::fail, error.cause, error.fix};
    return {"address", Verdict::warn, error.cause, "connect with rdma:// on InfiniBand, at its IPoIB address"};
  }
}

/// Empty if no device can be used.
std::vector<RdmaPort> usable_ports() try { return transport::list_rdma_ports(); } catch (const std::runtime_error&) {
  return {};
}

/// The one that carries the address, or else the first.
std::string serving_device(const std::vector<RdmaPort>& ports, const std::optional<transport::Ip>& address) {
  for (const RdmaPort& port : ports) {
    if (address && std::ranges::count(port.gids, *address, &transport::GidEntry::gid) > 0) return port.device;
  }
  return ports.empty() ? "" : ports.front().device;
}

Finding examine_memory(std::size_t locked_bytes) {
  const MemoryRoom room = memory_room();
  const std::string detail =
      fmt::format("the buffers take {}, and {} has {} left", mib_text(locked_bytes), room.owner, mib_text(room.bytes));
  try {
    require_room_for_arena(locked_bytes);
    return {"memory", Verdict::ok, detail, ""};
  } catch (const ConfigError& error) {
    return {"memory", Verdict::fail, detail, error.what()};
  }
}

Finding examine_cpu_quota() {
  const std::optional<double> quota = cpu_quota();
  return judge("CPU quota", !quota || *quota > 2, quota ? fmt::format("{:.2f} cores", *quota) : "none",
               "allow over two cores, or pin it to cores of its own; the worker and its child must sleep between "
               "rounds otherwise");
}

/// Tries it, because a privileged process may lock more than its limit says.
Finding examine_memlock(std::size_t locked_bytes, bool has_rdma) {
  const Arena trial = make_arena(locked_bytes);
  return judge("memlock", lock_in_memory(trial.bytes), fmt::format("a worker locks {}", mib_text(locked_bytes)),
               memlock_advice(locked_bytes), has_rdma ? Verdict::fail : Verdict::warn);
}

Finding examine_io_uring() {
  try {
    const transport::Uring ring(2);
    return {"io_uring", Verdict::ok, "available", ""};
  } catch (const std::runtime_error& error) {
    return {"io_uring", Verdict::warn, error.what(),
            "allow it for a worker of eight engines or more; TCP works without"};
  }
}

Finding examine_huge_pages(std::size_t locked_bytes) {
  const std::size_t needed = round_up(locked_bytes, 2 << 20) >> 21;
  const std::size_t free = free_huge_pages();
  const std::string shared = first_line("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
  // The worker asks for them, which overrides every setting but this one.
  const bool transparent = !shared.empty() && shared.find("[deny]") == std::string::npos;
  return judge("huge pages", free >= needed || transparent,
               fmt::format("{} are free and the arena takes {}; transparent ones are {} for it", free, needed,
                           transparent ? "on" : "off"),
               fmt::format("sysctl vm.nr_hugepages={}", needed));
}

Finding examine_numa(const std::string& device) {
  if (!std::filesystem::exists("/sys/devices/system/node/node1")) return {"NUMA", Verdict::ok, "one node", ""};
  const std::string node = first_line("/sys/class/infiniband/" + device + "/device/numa_node");
  if (!parse_number<unsigned>(node)) return {"NUMA", Verdict::ok, "several nodes, and no RDMA device is tied to one"};
  cpu_set_t allowed;
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  bool all_local = true;
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    all_local &= !CPU_ISSET(cpu, &allowed) ||
                 std::filesystem::exists(fmt::format("/sys/devices/system/node/node{}/cpu{}", node, cpu));
  }
  return judge("NUMA", all_local, fmt::format("{} is on node {}", device, node),
               fmt::format("run under `numactl --cpunodebind={0} --membind={0}`", node));
}

Finding examine_governor() {
  const std::string governor = first_line("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor");
  return judge("CPU governor", governor.empty() || governor == "performance",
               governor.empty() ? "the kernel does not control the frequency" : governor,
               "cpupower frequency-set --governor performance");
}

}  // namespace

std::vector<Finding> examine_ports(const std::vector<RdmaPort>& ports, const std::optional<transport::Ip>& address) {
  if (ports.empty()) {
    return {{"devices", address ? Verdict::fail : Verdict::warn, "no RDMA device can be used, so only TCP is served",
             "install librdmacm1, ibverbs-providers and the card's driver; give a container /dev/infiniband"}};
  }
  std::vector<Finding> findings = {{"devices", Verdict::ok, fmt::format("{} RDMA port(s)", ports.size())}};
  for (const RdmaPort& port : ports) examine_port(port, findings);
  if (address) findings.push_back(examine_address(ports, *address));
  return findings;
}

std::vector<Finding> examine_machine(const std::optional<transport::Ip>& address, std::size_t locked_bytes) {
  const std::vector<RdmaPort> ports = usable_ports();
  std::vector<Finding> findings = examine_ports(ports, address);
  if (!ports.empty()) {
    findings.push_back(judge("rdma_cm", std::filesystem::exists("/dev/infiniband/rdma_cm"),
                             "rdma:// needs /dev/infiniband/rdma_cm", "modprobe rdma_ucm"));
  }
  findings.push_back(examine_memory(locked_bytes));
  if (findings.back().verdict == Verdict::ok) findings.push_back(examine_memlock(locked_bytes, !ports.empty()));
  findings.insert(findings.end(),
                  {examine_io_uring(), examine_huge_pages(locked_bytes), examine_numa(serving_device(ports, address)),
                   examine_governor(), examine_cpu_quota()});
  return findings;
}

}  // namespace dspark::ops
