dspark_library(dspark_worker
  SOURCES batcher.cpp dispatcher.cpp engines.cpp step_queue.cpp
    health.cpp injector.cpp state_machine.cpp stats.cpp worker.cpp
  LINKS dspark_protocol dspark_transport)
