// Choosing a device and a GID for an IP address, as pure functions over a table.
#pragma once

#include <optional>
#include <set>
#include <stdexcept>

#include "transport/wire/address.hpp"

namespace dspark::transport {

enum class GidType { infiniband, roce_v1, roce_v2 };

struct GidEntry {
  std::uint32_t index = 0;
  GidType type = GidType::roce_v2;
  Ip gid{};
};

/// Only the first two can be served. iWARP's listener would need the TCP port that the worker has, and the others, such
/// as AWS's EFA, have no reliable connections.
enum class Fabric { roce, infiniband, iwarp, other };

struct RdmaPort {
  std::string device;
  std::uint8_t number = 1;
  bool active = true;
  Fabric fabric = Fabric::roce;
  std::uint32_t mtu_bytes = 0;
  /// Only the entries in use, so indices may have holes.
  std::vector<GidEntry> gids;

  [[nodiscard]] bool is_roce() const { return fabric == Fabric::roce; }
  [[nodiscard]] bool is_infiniband() const { return fabric == Fabric::infiniband; }
};

/// The ports of this machine as they are now. Throws std::runtime_error if there are none.
std::vector<RdmaPort> list_rdma_ports();

struct GidChoice {
  RdmaPort port;
  GidEntry entry;
};

/// No GID can be used for an address. The message is the cause and the fix, in one line.
class GidError : public std::runtime_error {
 public:
  GidError(const std::string& its_cause, const std::string& its_fix)
      : std::runtime_error(its_cause + "; " + its_fix), cause(its_cause), fix(its_fix) {}

  std::string cause;
  std::string fix;
};

/// The RoCE v2 entry that carries `ip`, on an active port, and on `device` and at `index` if those are given. Throws
/// GidError if there is none.
GidChoice choose_gid(const std::vector<RdmaPort>& ports, const Ip& ip, std::string_view device,
                     std::optional<std::uint32_t> index);

/// Whether some port has a RoCE v2 GID that is not link-local, as a worker on a wildcard address needs.
bool has_routable_gid(const std::vector<RdmaPort>& ports);

/// The devices with an active port that a peer could reach a wildcard address through. Only `device`, if it is given.
std::set<std::string> usable_devices(const std::vector<RdmaPort>& ports, std::string_view device);

/// A line for each entry, each with a line break in front.
std::string describe_gids(const std::vector<RdmaPort>& ports);

}  // namespace dspark::transport
