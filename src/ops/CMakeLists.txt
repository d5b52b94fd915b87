dspark_library(dspark_ops
  SOURCES doctor.cpp http.cpp http_server.cpp metrics.cpp status_file.cpp
  LINKS dspark_transport dspark_worker)
