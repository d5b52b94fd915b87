dspark_library(dspark_ops
  SOURCES doctor.cpp http.cpp http_server.cpp metrics.cpp status_file.cpp
  LINKS dspark_transport dspark_worker)
target_compile_definitions(dspark_ops PRIVATE DSPARK_VERSION="${PROJECT_VERSION}")
