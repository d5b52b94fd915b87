# What all of the project's own code is compiled with.
add_library(dspark_settings INTERFACE)
target_include_directories(dspark_settings INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(dspark_settings INTERFACE
  -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion -Wno-missing-field-initializers
  $<$<BOOL:${DSPARK_WERROR}>:-Werror>)

# Lets `target`, and whatever links to it, include this folder's headers, as "worker/figures.hpp". No target has src/ on
# its include path, only a tree of links to the headers of its own folder. That is how the layers are enforced.
function(dspark_expose_headers target)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.hpp)
  # A subfolder that is a library has a tree of its own.
  file(GLOB_RECURSE lists */CMakeLists.txt)
  list(REMOVE_ITEM lists ${CMAKE_CURRENT_LIST_FILE})
  foreach(list IN LISTS lists)
    file(STRINGS ${list} libraries REGEX "^dspark_library")
    cmake_path(GET list PARENT_PATH folder)
    if(libraries)
      file(GLOB_RECURSE theirs ${folder}/*.hpp)
      list(REMOVE_ITEM headers ${theirs})
    endif()
  endforeach()

  file(RELATIVE_PATH here ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  string(REGEX REPLACE "^src/" "" prefix ${here})
  set(tree ${CMAKE_CURRENT_BINARY_DIR}/headers)
  file(REMOVE_RECURSE ${tree})
  foreach(header IN LISTS headers)
    file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${header})
    cmake_path(GET name PARENT_PATH folder)
    file(MAKE_DIRECTORY ${tree}/${prefix}/${folder})
    file(CREATE_LINK ${header} ${tree}/${prefix}/${name} SYMBOLIC)
  endforeach()
  target_include_directories(${target} PUBLIC ${tree})
endfunction()

# dspark_library(NAME [INTERNAL] SOURCES ... LINKS ...): one folder, with its subfolders. It can include the headers of
# what it links to, directly or not. Unless it is INTERNAL, it is part of the installed library.
function(dspark_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "INTERNAL" "" "SOURCES;LINKS")
  foreach(link IN LISTS arg_LINKS)
    if(NOT TARGET ${link})
      message(FATAL_ERROR "${name} may not use ${link}: a folder uses only those before it in the top CMakeLists.txt.")
    endif()
  endforeach()
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC dspark_settings ${arg_LINKS})
  dspark_expose_headers(${name})
  if(NOT arg_INTERNAL)
    set_property(GLOBAL APPEND PROPERTY DSPARK_INSTALLED_PARTS ${name})
  endif()
endfunction()

# dspark_program(NAME SOURCES ... LINKS ...): lands in the top of the build folder.
function(dspark_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE dspark_settings ${arg_LINKS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

# Adds each folder here that has something to build.
function(dspark_add_folders)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()
