dspark_library(dspark_engine
  SOURCES engine_core.cpp proposals.cpp row_cache.cpp windows.cpp
  LINKS dspark_client)
