#include "transport/rdma/devices.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <span>

#include "base/text.hpp"

namespace dspark::transport {
namespace {

class DeviceList {
 public:
  DeviceList() : list_(rdma_core().ibv_get_device_list(&count_)) {}

  [[nodiscard]] std::span<ibv_device*> all() const {
    return {list_.get(), list_ ? static_cast<std::size_t>(count_) : 0};
  }

 private:
  int count_ = 0;
  Owned<ibv_device*> list_;
};

/// librdmacm closes a removed device only when it lists the devices again. Release 44 sorts them by the low 32 bits of
/// their addresses, and can lose them all and deadlock if those lie further apart, so it is not asked to then.
void refresh_librdmacm(const ibv_device* removed, std::span<ibv_device*> present) {
  const auto is_near = [=](const ibv_device* other) {
    return std::abs(reinterpret_cast<std::intptr_t>(other) - reinterpret_cast<std::intptr_t>(removed)) < INT32_MAX / 2;
  };
  if (!std::ranges::all_of(present, is_near)) return;
  if (ibv_context** list = rdma_core().rdma_get_devices(nullptr)) rdma_core().rdma_free_devices(list);
}

ibv_port_attr query_port(ibv_context* device, std::uint8_t number) {
  ibv_port_attr attributes{};
  // The exported function takes the older struct that this one begins with, and that has every field that we read.
  check(rdma_core().ibv_query_port(device, number, reinterpret_cast<_compat_ibv_port_attr*>(&attributes)),
        "ibv_query_port");
  return attributes;
}

GidType to_gid_type(std::uint32_t type) {
  if (type == IBV_GID_TYPE_ROCE_V2) return GidType::roce_v2;
  return type == IBV_GID_TYPE_ROCE_V1 ? GidType::roce_v1 : GidType::infiniband;
}

}  // namespace

std::vector<std::string> list_device_names() {
  const DeviceList devices;
  if (devices.all().empty()) throw std::runtime_error("this machine has no RDMA device (`dsparkd doctor` says more)");
  std::vector<std::string> names;
  std::ranges::transform(devices.all(), std::back_inserter(names), rdma_core().ibv_get_device_name);
  return names;
}

Owned<ibv_context> open_device(std::string_view name) {
  // Before Linux 5.12, a fork would leave the device writing to the child's copy of our pages.
  [[maybe_unused]] static const int fork_safe =
      rdma_core().ibv_is_fork_initialized() == IBV_FORK_DISABLED ? rdma_core().ibv_fork_init() : 0;
  const DeviceList devices;
  for (ibv_device* device : devices.all()) {
    if (name == rdma_core().ibv_get_device_name(device))
      return own(rdma_core().ibv_open_device(device), "ibv_open_device");
  }
  throw std::runtime_error(fmt::format("there is no RDMA device {}; `dsparkd doctor` lists them", printable(name)));
}

Fabric fabric_of(ibv_transport_type transport, std::uint8_t link_layer) {
  if (transport != IBV_TRANSPORT_IB) return transport == IBV_TRANSPORT_IWARP ? Fabric::iwarp : Fabric::other;
  return link_layer == IBV_LINK_LAYER_ETHERNET ? Fabric::roce : Fabric::infiniband;
}

std::vector<RdmaPort> read_ports(ibv_context* device) {
  ibv_device_attr attributes{};
  check(rdma_core().ibv_query_device(device, &attributes), "ibv_query_device");
  std::vector<RdmaPort> ports;
  std::size_t table_size = 0;
  for (unsigned number = 1; number <= attributes.phys_port_cnt; ++number) {
    const ibv_port_attr port = query_port(device, static_cast<std::uint8_t>(number));
    ports.push_back({.device = std::string(device_name(device)),
                     .number = static_cast<std::uint8_t>(number),
                     .active = port.state == IBV_PORT_ACTIVE,
                     .fabric = fabric_of(device->device->transport_type, port.link_layer),
                     .mtu_bytes = 128U << port.active_mtu});
    table_size += static_cast<std::size_t>(port.gid_tbl_len);
  }

  // One call for all the entries in use, where a table has room for hundreds. It fills 64 KiB at most.
  std::vector<ibv_gid_entry> entries(std::min<std::size_t>(table_size, UINT16_MAX / sizeof(ibv_gid_entry)));
  const ssize_t count =
      rdma_core()._ibv_query_gid_table(device, entries.data(), entries.size(), 0, sizeof(ibv_gid_entry));
  if (count < 0) check(static_cast<int>(-count), "ibv_query_gid_table");
  for (const ibv_gid_entry& entry : std::span(entries).first(static_cast<std::size_t>(count))) {
    ports.at(entry.port_num - 1)
        .gids.push_back({entry.gid_index, to_gid_type(entry.gid_type), std::bit_cast<Ip>(entry.gid)});
  }
  return ports;
}

bool notice_removal(ibv_context* device) {
  // A card's driver cuts its users off. Soft-RoCE goes on answering until they have all let go.
  ibv_device_attr attributes{};
  const bool answers = rdma_core().ibv_query_device(device, &attributes) == 0;
  if (answers && ::access(device->device->dev_path, F_OK) == 0) return false;
  // The list alone would not do, since it is empty for a process that is out of descriptors.
  const DeviceList present;
  if (std::ranges::count(present.all(), device->device) > 0) return false;
  if (answers) refresh_librdmacm(device->device, present.all());
  return true;
}

ibv_mtu active_mtu(ibv_context* device, std::uint8_t port) { return query_port(device, port).active_mtu; }

std::vector<RdmaPort> list_rdma_ports() {
  std::vector<RdmaPort> ports;
  std::exception_ptr failure;
  for (const std::string& name : list_device_names()) {
    try {
      std::ranges::move(read_ports(open_device(name).get()), std::back_inserter(ports));
    } catch (const std::runtime_error&) {
      failure = std::current_exception();  // A device that is failing must not hide the others.
    }
  }
  if (ports.empty() && failure) std::rethrow_exception(failure);
  return ports;
}

}  // namespace dspark::transport
