// libibverbs and librdmacm, loaded when RDMA is first used.
//
// They load the drivers of the machine's cards, so a copy that came with a wheel would not work; and a machine without
// them must still serve TCP. The calls of the data path are inline in their headers and need no entry here.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

// These macros choose between functions at link time.
#undef ibv_query_port
#undef ibv_reg_mr

namespace dspark::transport {

/// Throws std::runtime_error if rdma-core is missing or lacks the function.
void* find_rdma_function(const char* name);

#define DSPARK_RDMA_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find_rdma_function(#name))  // NOLINT(*-parentheses)

struct RdmaCore {
  DSPARK_RDMA_FUNCTION(ibv_ack_cq_events);
  DSPARK_RDMA_FUNCTION(ibv_alloc_pd);
  DSPARK_RDMA_FUNCTION(ibv_close_device);
  DSPARK_RDMA_FUNCTION(ibv_create_comp_channel);
  DSPARK_RDMA_FUNCTION(ibv_create_cq);
  DSPARK_RDMA_FUNCTION(ibv_create_qp);
  DSPARK_RDMA_FUNCTION(ibv_dealloc_pd);
  DSPARK_RDMA_FUNCTION(ibv_dereg_mr);
  DSPARK_RDMA_FUNCTION(ibv_destroy_comp_channel);
  DSPARK_RDMA_FUNCTION(ibv_destroy_cq);
  DSPARK_RDMA_FUNCTION(ibv_destroy_qp);
  DSPARK_RDMA_FUNCTION(ibv_fork_init);
  DSPARK_RDMA_FUNCTION(ibv_free_device_list);
  DSPARK_RDMA_FUNCTION(ibv_get_cq_event);
  DSPARK_RDMA_FUNCTION(ibv_get_device_list);
  DSPARK_RDMA_FUNCTION(ibv_get_device_name);
  DSPARK_RDMA_FUNCTION(ibv_is_fork_initialized);
  DSPARK_RDMA_FUNCTION(ibv_modify_qp);
  DSPARK_RDMA_FUNCTION(ibv_open_device);
  DSPARK_RDMA_FUNCTION(ibv_query_device);
  DSPARK_RDMA_FUNCTION(_ibv_query_gid_table);
  DSPARK_RDMA_FUNCTION(ibv_query_port);
  DSPARK_RDMA_FUNCTION(ibv_query_qp);
  DSPARK_RDMA_FUNCTION(ibv_reg_mr);
  DSPARK_RDMA_FUNCTION(ibv_wc_status_str);
  DSPARK_RDMA_FUNCTION(rdma_accept);
  DSPARK_RDMA_FUNCTION(rdma_ack_cm_event);
  DSPARK_RDMA_FUNCTION(rdma_bind_addr);
  DSPARK_RDMA_FUNCTION(rdma_connect);
  DSPARK_RDMA_FUNCTION(rdma_create_event_channel);
  DSPARK_RDMA_FUNCTION(rdma_create_id);
  DSPARK_RDMA_FUNCTION(rdma_destroy_event_channel);
  DSPARK_RDMA_FUNCTION(rdma_destroy_id);
  DSPARK_RDMA_FUNCTION(rdma_establish);
  DSPARK_RDMA_FUNCTION(rdma_event_str);
  DSPARK_RDMA_FUNCTION(rdma_free_devices);
  DSPARK_RDMA_FUNCTION(rdma_get_cm_event);
  DSPARK_RDMA_FUNCTION(rdma_get_devices);
  DSPARK_RDMA_FUNCTION(rdma_init_qp_attr);
  DSPARK_RDMA_FUNCTION(rdma_listen);
  DSPARK_RDMA_FUNCTION(rdma_reject);
  DSPARK_RDMA_FUNCTION(rdma_resolve_addr);
  DSPARK_RDMA_FUNCTION(rdma_resolve_route);
  DSPARK_RDMA_FUNCTION(rdma_set_option);
};

#undef DSPARK_RDMA_FUNCTION

/// Throws as `find_rdma_function` does, until it has succeeded once.
const RdmaCore& rdma_core();

}  // namespace dspark::transport
