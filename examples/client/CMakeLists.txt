cmake_minimum_required(VERSION 3.22)
project(draft_example LANGUAGES CXX)

find_package(dsparkd REQUIRED)
add_executable(draft_example main.cpp)
target_link_libraries(draft_example PRIVATE dsparkd::dspark)
