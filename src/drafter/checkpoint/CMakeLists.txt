find_package(nlohmann_json 3 CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

dspark_library(dspark_checkpoint INTERNAL
  SOURCES
    # Files
    file.cpp folder.cpp identity.cpp json.cpp safetensors.cpp
    # From a config to a model
    built_in.cpp config.cpp eagle3.cpp keys.cpp packaging.cpp rope.cpp
    # From a model to its tensors and its spec
    checkpoint.cpp lender.cpp spec.cpp stored.cpp tensors.cpp
  LINKS dspark_base dspark_protocol nlohmann_json::nlohmann_json OpenSSL::Crypto)
