#include "transport/rdma/domain.hpp"

#include <fmt/core.h>

#include "base/memory.hpp"
#include "base/text.hpp"
#include "transport/rdma/gid_table.hpp"

namespace dspark::transport {
namespace {

RdmaPort read_port(ibv_context* device, std::uint8_t number) {
  ibv_port_attr attributes{};
  check(ibv_query_port(device, number, &attributes), "ibv_query_port");
  RdmaPort port{std::string(device_name(device)),    number,
                attributes.state == IBV_PORT_ACTIVE, attributes.link_layer == IBV_LINK_LAYER_ETHERNET,
                128U << attributes.active_mtu,       {}};
  for (std::uint32_t index = 0; index < static_cast<std::uint32_t>(attributes.gid_tbl_len); ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(device, number, index, &entry, 0) != 0) continue;
    const GidType type = entry.gid_type == IBV_GID_TYPE_ROCE_V2   ? GidType::roce_v2
                         : entry.gid_type == IBV_GID_TYPE_ROCE_V1 ? GidType::roce_v1
                                                                  : GidType::infiniband;
    port.gids.push_back({index, type, std::bit_cast<Ip>(entry.gid)});
  }
  return port;
}

}  // namespace

std::vector<ibv_context*> open_devices() {
  // Before Linux 5.12, a fork would leave the device writing to the child's copy of our pages.
  [[maybe_unused]] static const int fork_safe = ibv_is_fork_initialized() == IBV_FORK_DISABLED ? ibv_fork_init() : 0;
  int count = 0;
  const Owned<ibv_context*> list(rdma_get_devices(&count));
  if (!list || count == 0) throw std::runtime_error("this machine has no RDMA device (`dsparkd doctor` says more)");
  return {list.get(), list.get() + count};
}

std::vector<RdmaPort> list_rdma_ports() {
  std::vector<RdmaPort> ports;
  for (ibv_context* device : open_devices()) {
    ibv_device_attr attributes{};
    if (ibv_query_device(device, &attributes) != 0) continue;  // It is being removed.
    for (unsigned number = 1; number <= attributes.phys_port_cnt; ++number) {
      ports.push_back(read_port(device, static_cast<std::uint8_t>(number)));
    }
  }
  return ports;
}

Domain::Domain(ibv_context* device, const std::vector<MutableBytes>& buffers)
    : domain_(own(ibv_alloc_pd(device), "ibv_alloc_pd")) {
  ibv_device_attr attributes{};
  check(ibv_query_device(device, &attributes), "ibv_query_device");
  max_gather_ = static_cast<std::size_t>(attributes.max_sge);
  for (const MutableBytes buffer : buffers) buffer_bytes_ += buffer.size();
  for (const MutableBytes buffer : buffers) {
    if (!buffer.empty()) regions_.push_back(register_memory(buffer, IBV_ACCESS_LOCAL_WRITE));
  }
}

ibv_sge Domain::piece(Bytes bytes) const {
  const auto holds = [&](const Owned<ibv_mr>& region) {
    return reinterpret_cast<std::uintptr_t>(bytes.data()) - reinterpret_cast<std::uintptr_t>(region->addr) <
           region->length;
  };
  return piece_of(**std::find_if(regions_.begin(), regions_.end() - 1, holds), bytes);
}

Owned<ibv_mr> Domain::register_memory(MutableBytes buffer, unsigned access) const {
  Owned<ibv_mr> region(ibv_reg_mr(get(), buffer.data(), buffer.size(), access));
  if (region) return region;
  // Queues and per-connection buffers count against the same limit.
  constexpr std::size_t kQueueAllowanceBytes = std::size_t{1} << 20;
  throw std::runtime_error(fmt::format("cannot register memory with {} ({}): {}", device_name(device()), errno_text(),
                                       memlock_advice(std::max(buffer_bytes_, buffer.size()) + kQueueAllowanceBytes)));
}

std::shared_ptr<const Domain> Domains::of(ibv_context* device) {
  const std::vector<ibv_context*> present = open_devices();
  std::erase_if(domains_, [&](const auto& domain) {
    return std::find(present.begin(), present.end(), domain->device()) == present.end();
  });
  for (const auto& domain : domains_) {
    if (domain->device() == device) return domain;
  }
  return domains_.emplace_back(std::make_shared<Domain>(device, buffers_));
}

std::shared_ptr<const Domain> Domains::named(std::string_view name) {
  for (ibv_context* device : open_devices()) {
    if (device_name(device) == name) return of(device);
  }
  throw std::runtime_error(fmt::format("there is no RDMA device {}; `dsparkd doctor` lists them", name));
}

void Domains::forget(const ibv_context* device) {
  std::erase_if(domains_, [=](const auto& domain) { return domain->device() == device; });
}

}  // namespace dspark::transport
