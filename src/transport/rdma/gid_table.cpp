#include "transport/rdma/gid_table.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

namespace dspark::transport {
namespace {

/// Why an entry that carries the address cannot be used; empty if it can.
std::string find_objection(const RdmaPort& port, const GidEntry& entry, std::string_view device,
                           std::optional<std::uint32_t> index) {
  if (!device.empty() && device != port.device) {
    return fmt::format("is on {}, not on {}; correct the device or leave it out", port.device, device);
  }
  if (index && *index != entry.index) {
    return fmt::format("has GID index {}, not {}; leave the index out, since it moves", entry.index, *index);
  }
  if (!port.active) return fmt::format("is on {} port {}, which is down; bring the link up", port.device, port.number);
  return {};
}

}  // namespace

GidChoice choose_gid(const std::vector<RdmaPort>& ports, const Ip& ip, std::string_view device,
                     std::optional<std::uint32_t> index) {
  std::string objection;
  bool has_v1 = false;
  for (const RdmaPort& port : ports) {
    for (const GidEntry& entry : port.gids) {
      has_v1 |= entry.gid == ip && entry.type == GidType::roce_v1;
      if (entry.gid != ip || entry.type != GidType::roce_v2) continue;
      const std::string found = find_objection(port, entry, device, index);
      if (found.empty()) return {port, entry};
      // With the address on several devices, what is wrong on the one that was asked for matters most.
      if (objection.empty() || device == port.device) objection = found;
    }
  }
  if (objection.empty()) {
    objection = has_v1 ? "has only a RoCE v1 GID; enable RoCE v2 on the device"
                       : "is in no RoCE v2 GID; use an address of the RDMA interface";
  }
  throw std::runtime_error(fmt::format("{} {}{}", to_string(ip), objection, describe_gids(ports)));
}

bool has_routable_gid(const std::vector<RdmaPort>& ports) {
  const auto is_routable = [](const GidEntry& entry) {
    const bool link_local = entry.gid[0] == 0xFE && (entry.gid[1] & 0xC0) == 0x80;
    return entry.type == GidType::roce_v2 && !link_local;
  };
  return std::ranges::any_of(ports, [&](const RdmaPort& port) { return std::ranges::any_of(port.gids, is_routable); });
}

std::string describe_gids(const std::vector<RdmaPort>& ports) {
  static constexpr std::array<std::string_view, 3> kTypeNames = {"InfiniBand", "RoCE v1", "RoCE v2"};
  std::string table;
  for (const RdmaPort& port : ports) {
    const std::string name = fmt::format("{} port {} ({})", port.device, port.number, port.active ? "up" : "down");
    if (port.gids.empty()) table += fmt::format("\n  {} has no GID", name);
    for (const GidEntry& entry : port.gids) {
      table += fmt::format("\n  {} GID {}: {} {}", name, entry.index,
                           kTypeNames.at(static_cast<std::size_t>(entry.type)), to_string(entry.gid));
    }
  }
  return table;
}

}  // namespace dspark::transport
