dspark_library(dspark_client
  SOURCES client.cpp connector.cpp driver.cpp pending_round.cpp slots.cpp background_thread.cpp
  LINKS dspark_protocol dspark_transport)
