dspark_program(core_bench SOURCES core_bench.cpp
  LINKS dspark_client dspark_drafter dspark_worker benchmark::benchmark_main)
target_include_directories(core_bench PRIVATE ${PROJECT_SOURCE_DIR}/tests)
