if(DSPARK_RDMA)
  dspark_program(rdma_rounds SOURCES bare_loop.cpp rdma_rounds.cpp LINKS dspark_client PkgConfig::rdma)
endif()
