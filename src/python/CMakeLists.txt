find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_DOMAIN dsparkd NB_SUPPRESS_WARNINGS NOMINSIZE
  binding/batches.cpp binding/checkpoint.cpp binding/client.cpp binding/engine_core.cpp binding/module.cpp
  binding/python_drafter.cpp binding/server.cpp)
target_link_libraries(_core PRIVATE dspark_checkpoint dspark_child dspark_engine dspark_server)
dspark_expose_headers(_core)
# The process may hold other copies of what is linked in here.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION dsparkd)
  install(TARGETS dsparkd RUNTIME DESTINATION dsparkd/bin)
  if(DSPARK_BUNDLED_LICENSES)
    install(DIRECTORY ${DSPARK_BUNDLED_LICENSES}/ DESTINATION dsparkd/licenses)
  endif()
  return()
endif()

# build/python holds the package as a wheel lays it out. Links keep it in step with the sources.
set(package ${PROJECT_BINARY_DIR}/python/dsparkd)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/bin)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/dsparkd ${package}/bin/dsparkd SYMBOLIC)
file(GLOB parts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/dsparkd dsparkd/*)
list(REMOVE_ITEM parts __pycache__)
foreach(part IN LISTS parts)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/dsparkd/${part} ${package}/${part} SYMBOLIC)
endforeach()
