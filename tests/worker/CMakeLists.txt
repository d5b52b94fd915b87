dspark_test(hot_path_test SOURCES hot_path_test.cpp LINKS dspark_client dspark_drafter dspark_server test_allocations)

# This one gets neither src/ nor the static libraries: it sees what a user of the installed library sees.
add_executable(public_api_test public_api_test.cpp)
target_compile_options(public_api_test PRIVATE $<TARGET_PROPERTY:dspark_settings,INTERFACE_COMPILE_OPTIONS>)
target_link_libraries(public_api_test PRIVATE dsparkd::dspark GTest::gtest_main)
add_test(NAME public_api_test COMMAND public_api_test --gtest_brief=1)
