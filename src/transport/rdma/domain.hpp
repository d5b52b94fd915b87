#pragma once

#include <string_view>
#include <vector>

#include "base/bytes.hpp"
#include "transport/rdma/verbs.hpp"

namespace dspark::transport {

/// librdmacm's open devices. Using them for ofl as well lets both schemes share one registration.
std::vector<ibv_context*> open_devices();

inline std::string_view device_name(const ibv_context* device) { return ibv_get_device_name(device->device); }

/// One device's protection domain, with the long-lived buffers registered.
class Domain {
 public:
  Domain(ibv_context* device, const std::vector<MutableBytes>& buffers);

  [[nodiscard]] ibv_context* device() const { return domain_->context; }
  [[nodiscard]] ibv_pd* get() const { return domain_.get(); }
  /// The most pieces that one SEND can gather.
  [[nodiscard]] std::size_t max_gather() const { return max_gather_; }

  /// `bytes` lie in one of the long-lived buffers.
  [[nodiscard]] ibv_sge piece(Bytes bytes) const;
  /// For a buffer that lives as long as one connection.
  [[nodiscard]] Owned<ibv_mr> register_memory(MutableBytes buffer, unsigned access) const;

 private:
  Owned<ibv_pd> domain_;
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

  std::shared_ptr<const Domain> of(ibv_context* device);
  std::shared_ptr<const Domain> named(std::string_view name);
  /// Lets go of a device that is being removed.
  void forget(const ibv_context* device);

 private:
  std::vector<MutableBytes> buffers_;
  std::vector<std::shared_ptr<const Domain>> domains_;
};

}  // namespace dspark::transport
