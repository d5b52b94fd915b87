#include "transport/rdma/gid_table.hpp"

#include <fmt/core.h>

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
      objection = find_objection(port, entry, device, index);
      if (objection.empty()) return {port, entry};
    }
  }
  if (objection.empty()) {
    objection = has_v1 ? "has only a RoCE v1 GID; enable RoCE v2 on the device"
                       : "is in no RoCE v2 GID; use an address of the RDMA interface";
  }
  throw std::runtime_error(fmt::format("{} {}{}", to_string(ip), objection, describe_gids(ports)));
}

std::string describe_gids(const std::vector<RdmaPort>& ports) {
  static constexpr std::array<std::string_view, 3> kTypeNames = {"InfiniBand", "RoCE v1", "RoCE v2"};
  std::string table;
  for (const RdmaPort& port : ports) {
    for (const GidEntry& entry : port.gids) {
      table += fmt::format("\n  {} port {} ({}) GID {}: {} {}", port.device, port.number, port.active ? "up" : "down",
                           entry.index, kTypeNames.at(static_cast<std::size_t>(entry.type)), to_string(entry.gid));
    }
  }
  return table;
}

}  // namespace dspark::transport
