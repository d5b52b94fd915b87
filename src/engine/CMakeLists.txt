dspark_library(dspark_engine
  SOURCES
    engine_core.cpp proposals.cpp rounds.cpp row_cache.cpp windows.cpp
    # The policy, which has no I/O
    acceptance.cpp draft_choice.cpp policy.cpp step_cost.cpp timing.cpp
    recording/files.cpp recording/recorder.cpp
  LINKS dspark_client)
