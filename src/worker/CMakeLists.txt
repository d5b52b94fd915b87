find_package(nlohmann_json 3 CONFIG REQUIRED)

dspark_library(dspark_worker
  SOURCES dispatcher.cpp injector.cpp state_machine.cpp stats.cpp worker.cpp
  LINKS dspark_protocol dspark_transport nlohmann_json::nlohmann_json)
