dspark_test(policy_test SOURCES policy_test.cpp LINKS dspark_engine)
