dspark_test(native_test SOURCES kernels_test.cpp thread_pool_test.cpp LINKS dspark_native)

dspark_test(native_step_test SOURCES native_step_test.cpp LINKS dspark_native test_allocations)
target_compile_definitions(native_step_test PRIVATE DSPARK_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
