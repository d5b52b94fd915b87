// Finding and opening RDMA devices, and noticing that one has gone. All that throws, throws std::runtime_error.
#pragma once

#include <string>
#include <vector>

#include "transport/rdma/gid_table.hpp"
#include "transport/rdma/verbs.hpp"

namespace dspark::transport {

/// At least one.
std::vector<std::string> list_device_names();
Owned<ibv_context> open_device(std::string_view name);

inline std::string_view device_name(const ibv_context* device) {
  return rdma_core().ibv_get_device_name(device->device);
}
Fabric fabric_of(ibv_transport_type transport, std::uint8_t link_layer);
std::vector<RdmaPort> read_ports(ibv_context* device);
ibv_mtu active_mtu(ibv_context* device, std::uint8_t port);

/// If it has been removed, this also has librdmacm let go of it where the removal waits for that.
bool notice_removal(ibv_context* device);

}  // namespace dspark::transport
