dspark_program(native_floors SOURCES floors.cpp LINKS dspark_native)
