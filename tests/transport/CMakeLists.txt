dspark_test(tls_test SOURCES tls_test.cpp LINKS dspark_transport)
