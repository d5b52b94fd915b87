dspark_program(native_floors SOURCES floors.cpp multiply_adds.cpp LINKS dspark_native)
target_include_directories(native_floors PRIVATE .)
# Highway includes a file again for each instruction set.
set_target_properties(native_floors PROPERTIES UNITY_BUILD OFF)
