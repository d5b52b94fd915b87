dspark_program(core_bench SOURCES core_bench.cpp
  LINKS dspark_client dspark_drafter dspark_worker benchmark::benchmark_main)
