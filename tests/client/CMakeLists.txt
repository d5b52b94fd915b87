dspark_test(client_test
  SOURCES rounds_test.cpp recovery_test.cpp
  LINKS dspark_client dspark_drafter dspark_server test_allocations)
dspark_test(simulator_test
  SOURCES fleet_simulator_test.cpp lasting_troubles_test.cpp serving_simulator_test.cpp
    simulated_world.cpp simulator_test.cpp
  LINKS dspark_client dspark_drafter dspark_tools dspark_worker)
dspark_program(buggy_worker SOURCES buggy_worker.cpp LINKS dspark_drafter dspark_server)
