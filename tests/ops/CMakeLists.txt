dspark_program(moody_worker SOURCES moody_worker.cpp LINKS dspark_ops)
