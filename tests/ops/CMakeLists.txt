dspark_program(moody_worker SOURCES moody_worker.cpp LINKS dspark_server)
target_include_directories(moody_worker PRIVATE ${PROJECT_SOURCE_DIR}/tests)
dspark_test(doctor_test SOURCES doctor_test.cpp LINKS dspark_ops)
