find_package(GTest CONFIG REQUIRED)

# dspark_test(NAME SOURCES ... LINKS ...): one GoogleTest program.
function(dspark_test name)
  dspark_program(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

dspark_add_folders()
