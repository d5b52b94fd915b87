// Choosing a device and a GID for an IP address, as pure functions over a table.
#pragma once

#include <optional>

#include "transport/address.hpp"

namespace dspark::transport {

enum class GidType { infiniband, roce_v1, roce_v2 };

struct GidEntry {
  std::uint32_t index = 0;
  GidType type = GidType::roce_v2;
  Ip gid{};
};

struct RdmaPort {
  std::string device;
  std::uint8_t number = 1;
  bool active = true;
  bool is_ethernet = true;
  std::uint32_t mtu_bytes = 0;
  /// Only the entries in use, so indices may have holes.
  std::vector<GidEntry> gids;
};

/// The ports of this machine as they are now. Throws std::runtime_error if there are none.
std::vector<RdmaPort> list_rdma_ports();

struct GidChoice {
  RdmaPort port;
  GidEntry entry;
};

/// The RoCE v2 entry that carries `ip`, on an active port, and on `device` and at `index` if those are given. If there
/// is none, throws std::runtime_error with the reason on its first line and then the table.
GidChoice choose_gid(const std::vector<RdmaPort>& ports, const Ip& ip, std::string_view device,
                     std::optional<std::uint32_t> index);

/// A line for each entry, each with a line break in front.
std::string describe_gids(const std::vector<RdmaPort>& ports);

}  // namespace dspark::transport
