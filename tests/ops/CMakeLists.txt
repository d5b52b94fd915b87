dspark_program(moody_worker SOURCES moody_worker.cpp LINKS dspark_server)
dspark_test(doctor_test SOURCES doctor_test.cpp LINKS dspark_ops)
