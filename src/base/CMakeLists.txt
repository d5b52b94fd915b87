find_package(fmt 8 CONFIG REQUIRED)
find_package(spdlog 1.9 CONFIG REQUIRED)

dspark_library(dspark_base
  SOURCES allowance.cpp fd.cpp fork_guard.cpp log.cpp memory.cpp prefaulter.cpp slot_memory.cpp text.cpp unix_socket.cpp
  LINKS Threads::Threads)
if(DSPARK_HEADER_ONLY_LOGGING)
  target_link_libraries(dspark_base PUBLIC fmt::fmt-header-only spdlog::spdlog_header_only)
else()
  target_link_libraries(dspark_base PUBLIC fmt::fmt spdlog::spdlog)
endif()
