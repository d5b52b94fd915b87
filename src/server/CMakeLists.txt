dspark_library(dspark_server
  SOURCES exit.cpp options.cpp server.cpp service.cpp
  LINKS dspark_ops dspark_transport dspark_worker)
