# Under the fuzz preset each target is a libFuzzer program. In any other build it replays the files that it is given.
# Either way, ctest runs it over its corpus.
add_library(fuzz_replay OBJECT replay.cpp)
target_link_libraries(fuzz_replay PRIVATE dspark_settings)
add_custom_target(fuzzers)

function(dspark_fuzzer name)
  dspark_program(${name}_fuzz SOURCES ${name}_fuzz.cpp ${ARGN})
  target_include_directories(${name}_fuzz PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  if(DSPARK_FUZZ)
    target_link_options(${name}_fuzz PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(${name}_fuzz PRIVATE fuzz_replay)
  endif()
  add_dependencies(fuzzers ${name}_fuzz)
  file(GLOB corpus CONFIGURE_DEPENDS corpus/${name}/*)
  add_test(NAME ${name}_fuzz COMMAND ${name}_fuzz ${corpus})
endfunction()

dspark_fuzzer(child_lines LINKS dspark_child)
dspark_fuzzer(framing LINKS dspark_server)
dspark_fuzzer(messages LINKS dspark_drafter dspark_worker)
dspark_fuzzer(replies LINKS dspark_protocol)
if(DSPARK_FUZZ)
  # The library's kernels take minutes to instrument, and the parser needs none of them.
  find_package(nlohmann_json 3 CONFIG REQUIRED)
  dspark_fuzzer(safetensors ${PROJECT_SOURCE_DIR}/src/drafter/native/safetensors.cpp
    LINKS dspark_base nlohmann_json::nlohmann_json)
else()
  dspark_fuzzer(safetensors LINKS dspark_native)
endif()
