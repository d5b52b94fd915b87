dspark_test(gid_table_test SOURCES gid_table_test.cpp LINKS dspark_transport)
dspark_test(tokens_test SOURCES tokens_test.cpp LINKS dspark_transport)

if(DSPARK_RDMA)
  target_sources(gid_table_test PRIVATE fabric_test.cpp)
  dspark_program(ofl_rdma_peer SOURCES ofl_rdma_peer.c LINKS PkgConfig::rdma)
  dspark_program(cm_rdma_peer SOURCES cm_rdma_peer.c LINKS PkgConfig::rdma)
  dspark_program(rdma_engine SOURCES rdma_engine.cpp LINKS dspark_client)

  add_library(fork_on_signal MODULE fork_on_signal.c)
  add_library(verbs_spy MODULE verbs_spy.cpp)
  foreach(preloaded fork_on_signal verbs_spy)
    target_link_libraries(${preloaded} PRIVATE dspark_settings)
    set_target_properties(${preloaded} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
      CXX_VISIBILITY_PRESET default)
  endforeach()
endif()
