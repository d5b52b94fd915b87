dspark_library(dspark_worker
  SOURCES dispatcher.cpp health.cpp injector.cpp state_machine.cpp stats.cpp worker.cpp
  LINKS dspark_protocol dspark_transport)
