dspark_library(dspark_child INTERNAL
  SOURCES child_drafter.cpp host.cpp lines.cpp mailbox.cpp output_relay.cpp process.cpp supervisor.cpp
  LINKS dspark_drafter dspark_worker)
