find_package(spdlog 1.9 CONFIG REQUIRED)

dspark_library(dspark_base
  SOURCES fd.cpp log.cpp memory.cpp text.cpp
  LINKS spdlog::spdlog Threads::Threads)
