dspark_library(dspark_worker
  SOURCES
    dispatcher.cpp injector.cpp restarts.cpp stats.cpp worker.cpp
    health/health.cpp
    scheduling/batcher.cpp scheduling/step_queue.cpp
    sessions/engines.cpp sessions/sessions.cpp sessions/state_machine.cpp
  LINKS dspark_protocol dspark_transport)
