#include "transport/rdma/gid_table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace dspark::transport {
namespace {

/// Why an entry that carries the address cannot be used; nothing if it can.
std::optional<GidError> find_objection(const RdmaPort& port, const GidEntry& entry, std::string_view device,
                                       std::optional<std::uint32_t> index) {
  const std::string address = to_string(entry.gid);
  if (!device.empty() && device != port.device) {
    return GidError(fmt::format("{} is on {}, not on {}", address, port.device, device),
                    "correct the device or leave it out");
  }
  if (index && *index != entry.index) {
    return GidError(fmt::format("{} has GID index {}, not {}", address, entry.index, *index),
                    "leave the index out, since it moves");
  }
  if (port.active) return {};
  return GidError(fmt::format("{} is on {} port {}, which is down", address, port.device, port.number),
                  "bring the link up");
}

}  // namespace

GidChoice choose_gid(const std::vector<RdmaPort>& ports, const Ip& ip, std::string_view device,
                     std::optional<std::uint32_t> index) {
  std::optional<GidError> objection;
  bool has_v1 = false;
  for (const RdmaPort& port : ports) {
    for (const GidEntry& entry : port.gids) {
      has_v1 |= entry.gid == ip && entry.type == GidType::roce_v1;
      if (entry.gid != ip || entry.type != GidType::roce_v2) continue;
      const auto found = find_objection(port, entry, device, index);
      if (!found) return {port, entry};
      // With the address on several devices, what is wrong on the one that was asked for matters most.
      if (!objection || device == port.device) objection = found;
    }
  }
  if (objection) throw GidError(*objection);
  if (has_v1) throw GidError(to_string(ip) + " has only a RoCE v1 GID", "enable RoCE v2 on the device");
  throw GidError(to_string(ip) + " is in no RoCE v2 GID", "use an address of the RDMA interface");
}

bool has_routable_gid(const std::vector<RdmaPort>& ports) {
  const auto is_routable = [](const GidEntry& entry) {
    const bool link_local = entry.gid[0] == 0xFE && (entry.gid[1] & 0xC0) == 0x80;
    return entry.type == GidType::roce_v2 && !link_local;
  };
  return std::ranges::any_of(ports, [&](const RdmaPort& port) { return std::ranges::any_of(port.gids, is_routable); });
}

std::set<std::string> usable_devices(const std::vector<RdmaPort>& ports, std::string_view device) {
  std::set<std::string> devices;
  for (const RdmaPort& port : ports) {
    const bool usable = port.active && (port.is_infiniband() || has_routable_gid({port}));
    if (usable && (device.empty() || device == port.device)) devices.insert(port.device);
  }
  return devices;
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
