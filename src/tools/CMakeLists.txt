dspark_library(dspark_tools INTERNAL
  SOURCES bare_connection.cpp baseline.cpp bench.cpp checked_engine.cpp hammer.cpp latency.cpp plot.cpp probe.cpp
    recording.cpp remote.cpp replay.cpp replay_report.cpp reports.cpp retries.cpp serving.cpp traffic.cpp
  LINKS dspark_checkpoint dspark_client dspark_drafter dspark_engine)
target_compile_definitions(dspark_tools PRIVATE DSPARK_VERSION="${PROJECT_VERSION}")
