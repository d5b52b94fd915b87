// Owners for the objects of libibverbs and librdmacm.
#pragma once

#include <memory>
#include <system_error>

#include "transport/rdma/rdma_core.hpp"

namespace dspark::transport {

struct VerbsDeleter {
  void operator()(ibv_device** list) const { rdma_core().ibv_free_device_list(list); }
  void operator()(ibv_context* device) const { rdma_core().ibv_close_device(device); }
  void operator()(ibv_pd* domain) const { rdma_core().ibv_dealloc_pd(domain); }
  void operator()(ibv_mr* region) const { rdma_core().ibv_dereg_mr(region); }
  void operator()(ibv_comp_channel* channel) const { rdma_core().ibv_destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const { rdma_core().ibv_destroy_cq(queue); }
  void operator()(ibv_qp* pair) const { rdma_core().ibv_destroy_qp(pair); }
  void operator()(rdma_event_channel* channel) const { rdma_core().rdma_destroy_event_channel(channel); }
  void operator()(rdma_cm_id* id) const { rdma_core().rdma_destroy_id(id); }
  void operator()(rdma_cm_event* event) const { rdma_core().rdma_ack_cm_event(event); }
};

template <typename T>
using Owned = std::unique_ptr<T, VerbsDeleter>;

/// For calls that give an object, or null with errno set.
template <typename T>
Owned<T> own(T* object, const char* call) {
  if (object == nullptr) throw std::system_error(errno, std::generic_category(), call);
  return Owned<T>(object);
}

/// For calls that give 0, an errno, or -1 with errno set.
inline void check(int result, const char* call) {
  if (result != 0) throw std::system_error(result > 0 ? result : errno, std::generic_category(), call);
}

}  // namespace dspark::transport
