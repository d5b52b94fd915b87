dspark_library(dspark_drafter
  SOURCES hash_rule.cpp lookup.cpp sampler.cpp test_drafters.cpp
  LINKS dspark_protocol)

add_subdirectory(checkpoint)
add_subdirectory(child)
add_subdirectory(native)
