dspark_library(dspark_worker
  SOURCES
    dispatcher.cpp injector.cpp restarts.cpp sizes.cpp stats.cpp worker.cpp
    health/health.cpp
    scheduling/backlog.cpp scheduling/batcher.cpp scheduling/cost_curve.cpp scheduling/scheduler.cpp
    scheduling/step_queue.cpp scheduling/workload.cpp
    sessions/engines.cpp sessions/sessions.cpp sessions/state_machine.cpp
  LINKS dspark_protocol dspark_transport)
