find_package(hwy 1.0 CONFIG REQUIRED)

dspark_library(dspark_native INTERNAL
  SOURCES
    # Arithmetic
    buffer.cpp kernels.cpp matrix.cpp packing.cpp tensor.cpp thread_pool.cpp
    # The model
    context.cpp heads.cpp layers.cpp projection.cpp rescorer.cpp selector.cpp weights.cpp
    # Drafting with it
    in_blocks.cpp native_drafter.cpp one_by_one.cpp
  LINKS dspark_base dspark_protocol dspark_checkpoint dspark_drafter hwy::hwy)
# Highway includes this file again for each instruction set.
set_source_files_properties(kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR})
