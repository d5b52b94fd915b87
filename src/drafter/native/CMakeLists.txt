find_package(hwy 1.0 CONFIG REQUIRED)
find_package(nlohmann_json 3 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

dspark_library(dspark_native
  SOURCES
    # Reading a checkpoint
    checkpoint.cpp config.cpp mapped_file.cpp safetensors.cpp tensor.cpp
    # Arithmetic
    buffer.cpp kernels.cpp matrix.cpp thread_pool.cpp
    # The model
    backbone.cpp heads.cpp native_drafter.cpp weights.cpp
  LINKS dspark_base dspark_protocol dspark_drafter hwy::hwy nlohmann_json::nlohmann_json OpenSSL::Crypto)
# Highway includes this file again for each instruction set.
set_source_files_properties(kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
