pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)

dspark_library(dspark_ops
  SOURCES doctor.cpp http_server.cpp metrics.cpp server.cpp status_file.cpp watchdog.cpp
  LINKS dspark_worker PkgConfig::prometheus)
