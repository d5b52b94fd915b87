#include "transport/rdma/domain.hpp"

#include <fmt/format.h>

#include "base/memory.hpp"
#include "base/text.hpp"

namespace dspark::transport {

Domain::Domain(std::string_view device_name, const std::vector<MutableBytes>& buffers)
    : device_(open_device(device_name)), domain_(own(rdma_core().ibv_alloc_pd(device()), "ibv_alloc_pd")) {
  ibv_device_attr attributes{};
  check(rdma_core().ibv_query_device(device(), &attributes), "ibv_query_device");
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
  Owned<ibv_mr> region(rdma_core().ibv_reg_mr(get(), buffer.data(), buffer.size(), static_cast<int>(access)));
  if (region) return region;
  // Queues and per-connection buffers count against the same limit.
  constexpr std::size_t kQueueAllowanceBytes = std::size_t{1} << 20;
  throw std::runtime_error(fmt::format("cannot register memory with {} ({}): {}", device_name(device()), errno_text(),
                                       memlock_advice(std::max(buffer_bytes_, buffer.size()) + kQueueAllowanceBytes)));
}

std::shared_ptr<const Domain> Domains::named(std::string_view name) {
  drop_removed();
  for (const auto& domain : domains_) {
    if (device_name(domain->device()) == name) return domain;
  }
  return domains_.emplace_back(std::make_shared<Domain>(name, buffers_));
}

GidChoice Domains::find_gid(const Ip& ip, std::string_view device, std::optional<std::uint32_t> index) {
  drop_removed();
  // Opening every card of a machine is slow, and the address is nearly always on one that is open already.
  try {
    std::vector<RdmaPort> ports;
    for (const auto& domain : domains_) std::ranges::move(read_ports(domain->device()), std::back_inserter(ports));
    return choose_gid(ports, ip, device, index);
  } catch (const std::runtime_error&) {
    return choose_gid(list_rdma_ports(), ip, device, index);
  }
}

void Domains::drop_removed() {
  for (const auto& domain : domains_) {
    if (notice_removal(domain->device())) domain->mark_removed();
  }
  std::erase_if(domains_, [](const auto& domain) { return domain->is_removed(); });
}

}  // namespace dspark::transport
