#pragma once

#include <atomic>
#include <vector>

#include "base/bytes.hpp"
#include "transport/rdma/devices.hpp"

namespace dspark::transport {

/// One device's protection domain, with the long-lived buffers registered.
class Domain {
 public:
  Domain(std::string_view device_name, const std::vector<MutableBytes>& buffers);

  [[nodiscard]] ibv_context* device() const { return device_.get(); }
  [[nodiscard]] ibv_pd* get() const { return domain_.get(); }
  /// The most pieces that one SEND can gather.
  [[nodiscard]] std::size_t max_gather() const { return max_gather_; }

  /// `bytes` lie in one of the long-lived buffers.
  [[nodiscard]] ibv_sge piece(Bytes bytes) const;
  /// For a buffer that lives as long as one connection.
  [[nodiscard]] Owned<ibv_mr> register_memory(MutableBytes buffer, unsigned access) const;

  /// Not every driver fails the queue pairs of a device that it removes, and some wait until they are destroyed.
  void mark_removed() { removed_.store(true, std::memory_order_relaxed); }
  [[nodiscard]] bool is_removed() const { return removed_.load(std::memory_order_relaxed); }

 private:
  Owned<ibv_context> device_;
  Owned<ibv_pd> domain_;
  std::atomic<bool> removed_{false};
  std::size_t max_gather_ = 0;
  std::size_t buffer_bytes_ = 0;
  std::vector<Owned<ibv_mr>> regions_;
};

inline ibv_sge piece_of(const ibv_mr& region, Bytes bytes) {
  return {reinterpret_cast<std::uintptr_t>(bytes.data()), static_cast<std::uint32_t>(bytes.size()), region.lkey};
}

/// Registers the same buffers once with each device that is asked for.
class Domains {
 public:
  explicit Domains(std::vector<MutableBytes> buffers) : buffers_(std::move(buffers)) {}

  [[nodiscard]] bool empty() const { return domains_.empty(); }

  /// These three throw std::runtime_error. The first registers the buffers, and lets go of them again.
  void try_out(std::string_view name) const { const Domain trial(name, buffers_); }
  std::shared_ptr<const Domain> named(std::string_view name);
  /// `choose_gid` on the tables as they are now, since a link flap or an address change moves GIDs.
  GidChoice find_gid(const Ip& ip, std::string_view device, std::optional<std::uint32_t> index);
  /// Marks the domains whose device has gone, and lets go of them.
  void drop_removed();

 private:
  std::vector<MutableBytes> buffers_;
  std::vector<std::shared_ptr<Domain>> domains_;
};

}  // namespace dspark::transport
