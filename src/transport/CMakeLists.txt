pkg_check_modules(uring REQUIRED IMPORTED_TARGET GLOBAL liburing>=2.3)

dspark_library(dspark_transport
  SOURCES
    address.cpp endpoint.cpp ofl.cpp rdma/gid_table.cpp tcp/framer.cpp tcp/socket.cpp
    # The worker's end
    admission.cpp greeting.cpp network_transport.cpp switchboard.cpp tcp/tcp_connection.cpp tcp/uring.cpp
    # The client's end
    dialer.cpp link.cpp tcp/tcp_link.cpp
  LINKS dspark_base PkgConfig::uring)

if(DSPARK_RDMA)
  pkg_check_modules(rdma IMPORTED_TARGET GLOBAL libibverbs librdmacm)
  if(NOT rdma_FOUND)
    message(FATAL_ERROR "rdma-core is missing. Install libibverbs-dev and librdmacm-dev, or pass -DDSPARK_RDMA=OFF.")
  endif()
  target_sources(dspark_transport PRIVATE
    rdma/cm.cpp rdma/devices.cpp rdma/domain.cpp rdma/queue_pair.cpp
    rdma/rdma_connection.cpp rdma/rdma_service.cpp rdma/rdma_dialer.cpp rdma/rdma_link.cpp)
  target_link_libraries(dspark_transport PUBLIC PkgConfig::rdma)
else()
  target_sources(dspark_transport PRIVATE rdma/without_rdma.cpp)
endif()
