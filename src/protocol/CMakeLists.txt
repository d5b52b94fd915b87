find_package(nlohmann_json 3 CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
find_path(RANDOM123_INCLUDE_DIR Random123/philox.h REQUIRED)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET GLOBAL libsodium)

dspark_library(dspark_protocol
  SOURCES
    draft_table.cpp hello.cpp projection.cpp row_format.cpp sampling.cpp
    spec.cpp spec_fields.cpp spec_json.cpp status.cpp step.cpp step_reply.cpp
  LINKS dspark_base nlohmann_json::nlohmann_json PkgConfig::sodium ZLIB::ZLIB)
target_include_directories(dspark_protocol SYSTEM PRIVATE ${RANDOM123_INCLUDE_DIR})
