target_sources(dspark_transport PRIVATE gid_table.cpp medium.cpp)
if(NOT DSPARK_RDMA)
  target_sources(dspark_transport PRIVATE without_rdma.cpp)
  return()
endif()

pkg_check_modules(rdma IMPORTED_TARGET GLOBAL libibverbs librdmacm)
if(NOT rdma_FOUND)
  message(FATAL_ERROR "rdma-core is missing. Install libibverbs-dev and librdmacm-dev, or pass -DDSPARK_RDMA=OFF.")
endif()
target_sources(dspark_transport PRIVATE
  cm.cpp devices.cpp domain.cpp queue_pair.cpp rdma_core.cpp
  rdma_acceptor.cpp rdma_connection.cpp rdma_link.cpp rdma_link_factory.cpp)
# Only the headers: rdma_core.cpp loads the libraries at run time.
target_include_directories(dspark_transport SYSTEM PUBLIC ${rdma_INCLUDE_DIRS})
target_link_libraries(dspark_transport PUBLIC ${CMAKE_DL_LIBS})
