find_package(nlohmann_json 3 CONFIG REQUIRED)

dspark_library(dspark_tools
  SOURCES bare_line.cpp bench.cpp checked_engine.cpp hammer.cpp latency.cpp probe.cpp reports.cpp target.cpp
  LINKS dspark_client dspark_drafter nlohmann_json::nlohmann_json)
