find_package(nlohmann_json 3 CONFIG REQUIRED)

dspark_library(dspark_child
  SOURCES child_drafter.cpp host.cpp lines.cpp mailbox.cpp process.cpp supervisor.cpp
  LINKS dspark_drafter nlohmann_json::nlohmann_json)
