dspark_program(native_floors SOURCES floors.cpp multiply_adds.cpp LINKS dspark_native)
target_include_directories(native_floors PRIVATE .)
