dspark_library(dspark_tools INTERNAL
  SOURCES bare_connection.cpp bench.cpp checked_engine.cpp hammer.cpp latency.cpp probe.cpp remote.cpp reports.cpp
    serving.cpp traffic.cpp
  LINKS dspark_client dspark_drafter)
