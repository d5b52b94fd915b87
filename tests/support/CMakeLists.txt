add_library(test_allocations OBJECT allocations.cpp)
target_link_libraries(test_allocations PRIVATE dspark_settings)
target_include_directories(test_allocations PRIVATE ..)
